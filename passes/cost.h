#pragma once

#include <algorithm>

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

/// What a collective takes to start, in launches of a kernel.
constexpr double kExchangeLaunches = 20;
/// Copies to the host and back travel side by side, so each counts as this much of its time.
constexpr double kOneWayShare = 0.5;

/// The time of a collective in which a replica sends so many bytes.
inline double exchange_time(double bytes, const TargetTraits& traits) {
  return kExchangeLaunches * traits.launch_time + bytes * traits.byte_time * traits.link_slowdown;
}

/// The time of a copy to or from the host.
inline double copy_time(double bytes, const TargetTraits& traits) {
  return traits.launch_time + bytes * traits.byte_time * traits.host_slowdown;
}

/// The time of a step whose kernels and whose transfers would take these times alone.
inline double overlapped_time(double computing, double moving, double exposed_share) {
  return std::max(computing, moving) + exposed_share * std::min(computing, moving);
}

/// The time of a collective, or of a copy to or from the host. It is 0 for any other op.
double transfer_time(const ir::Op& op, const TargetTraits& traits);

/// The vector operations that an op other than a contraction does for each element.
double operations_of(const ir::Op& op);

/// The time that a primitive spends on arithmetic.
double arithmetic_time(const ir::Op& op);

/// The time of a `fused` op: its launch, its arithmetic and its memory traffic.
double fused_time(const ir::Op& fused, const ir::Values& captured, const TargetTraits& traits);

inline double bytes_of(ir::Value value) { return static_cast<double>(value.type().bytes()); }

}  // namespace gradplan::passes
