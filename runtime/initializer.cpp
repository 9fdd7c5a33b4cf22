#include "runtime/initializer.h"

#include <algorithm>
#include <cstring>

#include "support/error.h"
#include "support/random.h"

namespace gradplan::runtime {
namespace {

double draw(const Initializer& initializer, Random& random) {
  const auto& [kind, a, b] = initializer;
  if (kind == Initializer::Kind::uniform) return a + (b - a) * random.uniform();
  if (kind == Initializer::Kind::normal) return a + b * random.normal();
  return a;
}

}  // namespace

io::HostTensor initial_value(const StateVariable& variable, uint64_t seed) {
  io::HostTensor tensor = io::HostTensor::zeros(variable.type);
  initial_elements(variable, seed)(0, tensor.data);
  return tensor;
}

io::ElementSource initial_elements(const StateVariable& variable, uint64_t seed) {
  if (variable.role == StateRole::seed)
    return [seed](int64_t, std::span<std::byte> bytes) { std::memcpy(bytes.data(), &seed, sizeof seed); };
  return [variable, random = Random(seed, variable.name), next = int64_t{0}](
             int64_t first, std::span<std::byte> bytes) mutable {
    constexpr int64_t kChunk = 4096;
    const DType dtype = variable.type.dtype;
    // A replica's part starts in the middle of the whole tensor's draws.
    for (; next < first && variable.initializer.kind != Initializer::Kind::constant; ++next)
      draw(variable.initializer, random);
    next = first + std::ssize(bytes) / byte_size(dtype);
    std::vector<double> values;
    while (!bytes.empty()) {
      values.resize(std::min(kChunk, std::ssize(bytes) / byte_size(dtype)));
      for (double& value : values) value = draw(variable.initializer, random);
      try {
        std::ranges::copy(io::HostTensor::from_values({dtype, {std::ssize(values)}}, values).data,
                          bytes.begin());
      } catch (const UserError& error) {
        user_error("cannot initialise '{}': {}", variable.name, error.what());
      }
      bytes = bytes.subspan(values.size() * byte_size(dtype));
    }
  };
}

}  // namespace gradplan::runtime
