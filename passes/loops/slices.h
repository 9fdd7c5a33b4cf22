#pragma once

#include <optional>
#include <span>

#include "ir/ir.h"

/// Slices of one tensor that differ only in where they start, as the trips of a loop take them.
namespace gradplan::passes {

/// The `slice` of which `value` is a reshape, or null.
const ir::Op* slice_behind(ir::Value value);

/// Whether the slices have one type and step, and start apart on at most one axis, which is `axis` if that is
/// set. Otherwise it is set to the axis found.
bool start_apart(const ir::Op& first, const ir::Op& other, std::optional<int64_t>& axis);

/// What each of `slices` takes from `x`, along a new first axis. They start apart on `axis`.
ir::Value stack_slices(ir::Value x, std::span<const ir::Op* const> slices, int64_t axis);

/// What `slice` takes from `x` if it starts at the i64 scalar `start` on `axis`.
ir::Value slice_from(ir::Value x, const ir::Op& slice, int64_t axis, ir::Value start);

/// `concat` of `parts`, with each run of at least `shortest` slices of one tensor taken at once.
ir::Value concat_runs(const ir::Values& parts, int64_t axis, size_t shortest);

}  // namespace gradplan::passes
