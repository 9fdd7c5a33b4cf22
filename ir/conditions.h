#pragma once

#include "ir/ops.h"

/// Checks of any condition on data. The tensor is reduced at once to two scalars, so it need not live until
/// the call commits, and a loop keeps only those from each trip.
namespace gradplan::ir {

extern const OpDef kBits, kCheckCondition;

/// The i32 or i64 that has the bits of an f32 or f64.
Value bits(Value x);

/// Fails the call unless `holds` is true everywhere. `shown` has its shape, and "{}" in the message stands
/// for the element of `shown` where it first is false, with that index. Builds nothing if `holds` is true by
/// small constants alone.
void require(Value holds, const std::string& message, Value shown);
/// The same, with only the index after the message.
void require(Value holds, const std::string& message);

/// Whether the op is a `check` or a `check_condition`: the checks that a program asks for. Only these may be
/// in a region. Each passes where its first operand is zero.
bool is_data_check(const Op& op);

/// The dtype of the value that a `check_condition` or its `report` shows. Nothing for another `report`.
std::optional<DType> shown_dtype(const Op& op);

}  // namespace gradplan::ir
