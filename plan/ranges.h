#pragma once

#include <span>

#include "plan/plan.h"

/// The shapes of a variant that serves ranges of sizes.
namespace gradplan::plan {

/// Throws a UserError that names the first size that is outside its range.
void check_sizes(const Variant& variant, std::span<const int64_t> sizes);

/// Sets the axes of `shape` that vary, for that input or output at these sizes. Allocates nothing. Tells
/// whether any do.
bool resize(Shape& shape, const Variant& variant, Space space, int64_t slot, std::span<const int64_t> sizes);

/// The inputs and outputs that a call at these sizes passes. Those that vary are row-major.
Variant at_sizes(Variant variant, std::span<const int64_t> sizes);

/// Throws UserError if the ranges or the varying axes are malformed.
void validate_ranges(const Variant& variant);

}  // namespace gradplan::plan
