#pragma once

#include "ir/ops.h"

/// The ops that index, sort and accumulate along an axis, with dense constants, division and attention. The
/// rules of ops.h apply.
namespace gradplan::ir {

// ops/indexing.cpp. `index` has the rank of `x`, and its sizes on every axis but `axis`. Broadcasting it
// costs nothing. An index out of range reads zero or is dropped: rejecting it is the job of `check`.
extern const OpDef kTensor, kGather, kScatterAdd, kScatterSet, kScatterMax, kScatterMin;

/// The narrower of i32 and i64 that holds every position of an axis of this size.
inline DType position_type(int64_t size) { return size <= INT32_MAX ? DType::i32 : DType::i64; }

/// A constant with these row-major elements.
Value tensor(Builder& builder, const Tensor& elements);
/// The element of `x` whose position along `axis` is in `index`, which gives the result its shape.
Value gather(Value x, Value index, int64_t axis);
/// `x` with each of `updates`, in order along `axis`, combined into the element that `index` names. `kind` is
/// one of the four scatter ops.
Value scatter(const OpDef& kind, Value x, Value index, Value updates, int64_t axis);
bool is_scatter(const Op& op);
/// The elementwise op with which a scatter combines, or null if it replaces.
const OpDef* scatter_combiner(const Op& op);

// ops/sorting.cpp
extern const OpDef kArgsort, kCumsum;

/// The i64 positions of the first `count` elements along `axis` in a stable sort. NaN is the largest.
Value argsort(Value x, int64_t axis, int64_t count, bool descending);
/// Each element combined with those before it, or with `reverse`, those after it. `combine` is associative
/// and commutative, and `identity` changes nothing under it.
Value accumulate(Value x, int64_t axis, const std::function<Value(Value, Value)>& combine, double identity,
                 bool reverse = false);
/// The sum of each element and those before it, or with `reverse`, those after it.
Value cumsum(Value x, int64_t axis, bool reverse = false);

// ops/elementwise.cpp. An integer divided by zero gives zero, and an overflow wraps.
extern const OpDef kFloorDiv, kFmod;

/// For integers, the quotient rounded down.
inline Value floor_div(const Operand& x, const Operand& y) { return binary(kFloorDiv, x, y); }
/// The exact remainder of a quotient rounded toward zero.
inline Value fmod(const Operand& x, const Operand& y) { return binary(kFmod, x, y); }

// ops/attention.cpp
extern const OpDef kAttention;

/// How the scores of queries [..., L, E] against keys [..., S, E] become weights [..., L, S].
struct Scoring {
  Value mask;           ///< Added to the scaled scores, unless it is null.
  bool causal = false;  ///< Query i sees only the keys up to i.
  double scale = 1;
  int64_t first_query = 0;  ///< The position of a band's first row. No op has one.
  Value kept;  ///< Unless it is null, booleans [..., L, S]: the weights count as zeros where it is false.
};
/// The softmax of the scores, or zeros for a query whose keys are all masked. None is dropped.
Value attention_weights(Value query, Value key, const Scoring& scoring);
/// The weights times `value` [..., S, V].
Value attention(Value query, Value key, Value value, const Scoring& scoring);

}  // namespace gradplan::ir
