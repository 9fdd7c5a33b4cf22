#pragma once

#include "ir/ops.h"

/// Copies between a GPU and the host, in fused IR. A value is on the host if `to_host` gives it, or a `read`
/// of state that is there. Only `from_host`, and a `write` of such state, may take it.
namespace gradplan::ir {

extern const OpDef kToHost, kFromHost;

inline bool is_host_copy(const Op& op) { return op.is(kToHost) || op.is(kFromHost); }

/// Each keeps the name and the layout of `x`.
Value to_host(Value x);
Value from_host(Value x);

}  // namespace gradplan::ir
