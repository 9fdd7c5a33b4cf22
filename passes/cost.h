#pragma once

#include "ir/ir.h"
#include "passes/target_traits.h"

/// The model of time that target-neutral choices rest on. Its unit is one flop of a large product.
namespace gradplan::passes {

/// The time of moving a byte that is in cache, against one that is not.
constexpr double kCachedShare = 0.25;

/// The time to move a value of this size to or from memory.
inline double move_time(double bytes, const TargetTraits& traits) {
  return bytes * traits.byte_time * (bytes <= traits.cache_bytes ? kCachedShare : 1);
}

/// The vector operations that an op other than a contraction does for each element.
double operations_of(const ir::Op& op);

/// The time that a primitive spends on arithmetic.
double arithmetic_time(const ir::Op& op);

/// The time of a `fused` op: its launch, its arithmetic and its memory traffic.
double fused_time(const ir::Op& fused, const ir::Values& captured, const TargetTraits& traits);

inline double bytes_of(ir::Value value) { return static_cast<double>(value.type().bytes()); }

}  // namespace gradplan::passes
