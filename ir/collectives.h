#pragma once

#include "ir/ops.h"

/// Ops that take their operands from all of the `replicas` that run one function, and the markers from which
/// the replicate pass makes them.
namespace gradplan::ir {

extern const OpDef kAllReduce, kFromReplica, kAllGather, kReduceScatter, kGatherShards, kScatterShards,
    kParameterGradient, kUnshared;

inline bool is_collective(const Op& op) { return op.def->kind == OpKind::collective; }
/// Whether it is a collective that takes any number of operands, and gives a result like each.
inline bool takes_bucket(const Op& op) { return op.is(kAllReduce) || op.is(kFromReplica); }
/// Whether it is a collective, or has one in its regions.
bool holds_collective(const Op& op);

/// Every replica's `x`, combined by "sum", "max" or "min".
Value all_reduce(Value x, int64_t replicas, const std::string& combiner = "sum");
Value mean_over_replicas(Value x, int64_t replicas);
/// The `x` of the replica numbered `root`.
Value from_replica(Value x, int64_t replicas, int64_t root);
/// Every replica's `x`, stacked along a new first axis.
Value all_gather(Value x, int64_t replicas);
/// `x` has a row for each replica. Each gets the sum of the rows that are meant for it.
Value reduce_scatter(Value x);
/// The tensor of which each replica has a `part`: the next so many row-major elements, padded at the end.
Value gather_shards(Value part, const Shape& whole, int64_t replicas);
/// This replica's part of the sum of every replica's `x`.
Value scatter_shards(Value x, int64_t replicas);

/// Gives `x`, which one of those functions has made, and names the result of its collective. The plan's
/// buffer takes that name, by which replicas with different plans can tell that they exchange the same thing.
Value carrying(std::string name, Value x);

/// `gradient`, which is on its way into a parameter, and so is to be averaged over the replicas.
Value parameter_gradient(Value gradient);
/// `read` itself. It is of a buffer that each replica keeps for itself.
Value unshared(Value read);

/// One result of a collective on the replica `rank`, given each replica's operand for it.
Tensor evaluate_collective(const Op& op, size_t index, Tensors by_replica, int64_t rank);

}  // namespace gradplan::ir
