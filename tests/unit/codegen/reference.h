#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "ir/interpreter.h"

namespace gradplan::test {

/// What one call does.
struct Outcome {
  /// Outputs and the state after the call, which therefore need different names. A failed call has only
  /// state.
  ir::NamedTensors tensors;
  std::string failure;  ///< For a failed check, its subject, value and position.
};

/// One call of a module's first function on seeded data, as the interpreter runs it.
struct Reference {
  ir::NamedTensors inputs;
  ir::NamedTensors state;
  Outcome outcome;
  /// Floats must match to this fraction of their tensor's largest element.
  double bound = 0;
  /// Left out of comparisons. See find_ill_conditioned().
  std::set<std::string> ill_conditioned;
};

/// Only `grad` is expanded: no other pass has a say in the result.
Reference run_reference(const std::string& text, uint64_t seed);

/// The tensors that rounding alone moves too far on this data, as at a kink or after cancellation. No
/// compiler could be held to them.
std::set<std::string> find_ill_conditioned(const std::string& text, const Reference& reference);

/// Describes the first element that is out of bounds, or gives "".
std::string find_mismatch(const ir::Tensor& actual, const ir::Tensor& expected, double bound);

}  // namespace gradplan::test
