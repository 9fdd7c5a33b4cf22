#pragma once

#include "ir/ops.h"

/// Checks for NaN and infinity. A tensor is reduced at once to one i64 scalar, its *first non-finite*, so
/// that it need not live until it is checked. That is 0 if there is none, and otherwise kNonFiniteKinds times
/// the element's row-major position, plus its NonFinite.
namespace gradplan::ir {

constexpr int64_t kNonFiniteKinds = 4;

/// Its name in text is `check_finding`.
extern const OpDef kCheckNonFinite;

Value first_nan(Value x);
Value first_non_finite(Value x);

/// Fails the call unless each of `firsts` is 0. They are of tensors of `shape`, which `subject` names.
void check_non_finite(Value firsts, const Shape& shape, const std::string& subject);

}  // namespace gradplan::ir
