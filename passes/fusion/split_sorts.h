#pragma once

#include "ir/ir.h"
#include "passes/target_traits.h"

namespace gradplan::passes {

/// The result of the `argsort` op `sort` on `x`. If a few long lines leave most of the target idle, the best
/// of each part of a line are found first. If a line has too many results for one thread, it goes through a
/// sorting network, where every element has a thread.
ir::Value sort_in_parallel(const ir::Op& sort, ir::Value x, const TargetTraits& traits);

}  // namespace gradplan::passes
