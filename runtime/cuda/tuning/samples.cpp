#include "runtime/cuda/tuning/samples.h"

#include <algorithm>
#include <cmath>

#include "support/random.h"

namespace gradplan::runtime::cuda {
namespace {

// Primes, so that no axis of a tensor, and no pair of tensors, repeats in step.
constexpr std::array<int64_t, 3> kPeriods{65'521, 65'519, 4'093};
// bf16 holds every integer up to 256, which is then 16 standard deviations.
constexpr double kTermsInSum = 256;
constexpr double kMaxDensity = 0.75;
// f32 holds its multiples, and tf32 does not.
constexpr double kFineUnit = 1 + 0x1p-12;
constexpr double kNarrowTolerance = 0x1p-7;
constexpr double kTolerance = 0x1p-15;
constexpr double kSumError = 0x1p-20;

bool may_round(const plan::TunedCall& call) {
  return !call.library ||
         std::visit([](const auto& operation) { return operation.allows_tf32; }, call.library->operation);
}

}  // namespace

io::HostTensor sample_for(const TunedLaunch& tuned, int64_t argument) {
  const plan::Buffer& buffer = tuned.buffer(argument);
  const DType dtype = buffer.type.dtype;
  const auto& factors = tuned.call.factors;
  const size_t role = std::ranges::find(factors, argument) - factors.begin();
  std::vector<double> values(std::min(kPeriods.at(role), buffer.bytes / byte_size(dtype)));
  Random random(argument, "sample");
  const double density =
      std::min(std::sqrt(kTermsInSum / static_cast<double>(tuned.call.terms)), kMaxDensity);
  const double unit = role == 1 && dtype == DType::f32 && !may_round(tuned.call) ? kFineUnit : 1;
  for (double& value : values) {
    if (role < factors.size()) {
      value = random.uniform() >= density ? 0 : random.below(2) == 0 ? unit : -unit;
    } else if (is_float(dtype)) {
      value = static_cast<double>(1 + random.below(8)) / 4;  // It suits a root, a logarithm and a divisor.
    } else {
      value = dtype == DType::boolean ? static_cast<double>(random.below(2))
                                      : 0;  // 0 suits an index and a status.
    }
  }
  return io::HostTensor::from_values({dtype, {std::ssize(values)}}, values);
}

double typical_size(const io::HostTensor& result) {
  double total = 0;
  for (const double value : result.values()) total += std::isfinite(value) ? std::abs(value) : 0;
  return total / static_cast<double>(result.type.elements());
}

bool agree(const io::HostTensor& found, const io::HostTensor& expected, double size_of_terms) {
  if (found == expected) return true;
  if (!is_float(expected.type.dtype)) return false;
  const double typical = typical_size(expected);
  const double tolerance = is_narrow(expected.type.dtype) ? kNarrowTolerance : kTolerance;
  return std::ranges::equal(found.values(), expected.values(), [&](double a, double b) {
    if (!std::isfinite(b)) return a == b || (std::isnan(a) && std::isnan(b));
    return std::abs(a - b) <= tolerance * (std::abs(b) + typical) + kSumError * size_of_terms;
  });
}

}  // namespace gradplan::runtime::cuda
