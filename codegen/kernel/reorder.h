#pragma once

#include <span>

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen {

/// Whether the stage gives the same results before and after all of `others`. Nothing passes a loop's mark, a
/// pause or a collective.
bool can_pass(const Stage& stage, std::span<const Stage> others);

}  // namespace gradplan::codegen
