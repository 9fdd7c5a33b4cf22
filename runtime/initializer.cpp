#include "runtime/initializer.h"

#include <algorithm>
#include <cstring>

#include "runtime/base/random.h"
#include "support/error.h"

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
  if (variable.role == StateRole::seed) {
    std::memcpy(tensor.data.data(), &seed, sizeof seed);
    return tensor;
  }
  constexpr int64_t kChunk = 4096;
  Random random(seed, variable.name);
  std::vector<double> values;
  for (int64_t first = 0; first < variable.type.elements(); first += kChunk) {
    values.resize(std::min(kChunk, variable.type.elements() - first));
    for (double& value : values) value = draw(variable.initializer, random);
    try {
      tensor.set_values(first, values);
    } catch (const UserError& error) {
      user_error("cannot initialise '{}': {}", variable.name, error.what());
    }
  }
  return tensor;
}

}  // namespace gradplan::runtime
