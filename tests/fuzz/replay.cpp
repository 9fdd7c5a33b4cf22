// Runs a fuzz target on the named files, with no libFuzzer, and prints "accepted" or "refused" for each.

#include "support/error.h"
#include "support/file.h"
#include "tests/fuzz/fuzz.h"

int main(int argc, char** argv) {
  using namespace gradplan;
  return run_program(argv[0], [&] {
    for (const char* path : std::span(argv + 1, argc - 1)) {
      const SharedBytes input = map_file(path);
      try {
        fuzz::exercise(input);
        fmt::print("accepted {}\n", path);
      } catch (const UserError&) {
        fmt::print("refused {}\n", path);
      }
    }
    return 0;
  });
}
