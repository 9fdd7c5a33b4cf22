// Prints the f32 GFLOP/s of a loop of independent FMAs that touches no memory: the limit for any product.
// Usage: fma-peak x86-64-v3|x86-64-v4 THREADS

#include <string_view>

#include "support/error.h"
#include "support/parse_number.h"
#include "tools/run/limits.h"

int main(int argc, char** argv) {
  return gradplan::run_program("fma-peak", [&] {
    const std::optional<int> threads = argc == 3 ? gradplan::parse_number<int>(argv[2]) : std::nullopt;
    gradplan::user_check(threads > 0, "usage: fma-peak x86-64-v3|x86-64-v4 THREADS");
    fmt::print(
        "{:.1f}\n",
        gradplan::run::measure_flop_rate(std::string_view(argv[1]).starts_with("x86-64-v4"), *threads) / 1e9);
    return 0;
  });
}
