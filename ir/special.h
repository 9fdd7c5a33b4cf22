#pragma once

#include "ir/ops.h"

/// Special functions of floats. Each is a composite: a numerical method, with the exact derivative.
namespace gradplan::ir {

extern const OpDef kAtan2, kErfc, kErfinv, kLgamma, kPolygamma;

inline Value atan2(const Operand& y, const Operand& x) { return binary(kAtan2, y, x); }
inline Value erfc(Value x) { return apply(kErfc, {x}); }
inline Value erfinv(Value x) { return apply(kErfinv, {x}); }
/// log |gamma(x)|
inline Value lgamma(Value x) { return apply(kLgamma, {x}); }
/// Derivative `order` + 1 of lgamma.
inline Value polygamma(Value x, int64_t order) { return apply(kPolygamma, {x}, {{"order", order}}); }

/// Where a float is negative or is -0.
Value signbit(Value x);

}  // namespace gradplan::ir
