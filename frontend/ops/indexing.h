#pragma once

#include <optional>

#include "frontend/ops/ops.h"

/// PyTorch's operators that read or write by index, sort, or accumulate along a dim, and attention. The rules
/// of ops.h apply. An index out of range fails the call with its value, its position and its source line.
namespace gradplan::ops {

// indexing.cpp
enum class ScatterReduction : uint8_t { sum, mean, amax, amin };

/// The row `padding_idx` gets no gradient. It counts from 0; a negative one means none, as in ATen.
Value embedding(Value weight, Value indices, int64_t padding_idx);
Value gather(Value x, int64_t dim, Value index);
Value index_select(Value x, int64_t dim, Value index);
/// x[indices], with an integer tensor or None for each leading dim. Negative indices count from the end.
Value index(Value x, const Values& indices);
/// x[indices] = values, or +=. Of several writes to one place, the last wins. `indices` may instead hold one
/// boolean mask, if `values` is the same for all that it selects.
Value index_put(Value x, const Values& indices, Value values, bool accumulate);
Value scatter(Value x, int64_t dim, Value index, const Argument& source);
Value scatter_add(Value x, int64_t dim, Value index, const Argument& source);
Value scatter_reduce(Value x, int64_t dim, Value index, Value source, ScatterReduction reduction,
                     bool include_self);
Value index_add(Value x, int64_t dim, Value index, Value source, const Argument& alpha);
Value index_copy(Value x, int64_t dim, Value index, Value source);
Value index_fill(Value x, int64_t dim, Value index, const Argument& value);
Value one_hot(Value labels, int64_t num_classes);

// sorting.cpp. Equal elements keep their order, and NaN is the largest.
struct Selection {
  Value values;
  Value indices;
};

Selection sort(Value x, int64_t dim, bool descending);
Value argsort(Value x, int64_t dim, bool descending);
/// The result is always sorted.
Selection topk(Value x, int64_t k, int64_t dim, bool largest);
/// torch.max and torch.min along a dim. The gradient goes to the first of equal elements.
Selection max_dim(Value x, int64_t dim, bool keepdim);
Selection min_dim(Value x, int64_t dim, bool keepdim);

// cumulative.cpp. Integers and booleans add up and multiply as i64. No product is ever divided, so every
// derivative is right at zeros.
Value cumsum(Value x, int64_t dim);
Value cumprod(Value x, int64_t dim);
Value prod(Value x, const Dims& dims);
Value logcumsumexp(Value x, int64_t dim);
/// The last of equal elements is the one chosen.
Selection cummax(Value x, int64_t dim);
Selection cummin(Value x, int64_t dim);

// grid_sample.cpp
enum class GridPadding : uint8_t { zeros, border, reflection };

enum class GridMode : uint8_t { linear, nearest, cubic };

struct GridOptions {
  GridMode mode = GridMode::linear;
  GridPadding padding = GridPadding::zeros;
  bool align_corners = false;
};

/// With two or three spatial axes.
Value grid_sample(Value x, Value grid, const GridOptions& options);

// division.cpp. An integer divided by zero gives zero.
Value floor_divide(const Argument& x, const Argument& y);
/// torch.div with rounding_mode="trunc"
Value trunc_divide(const Argument& x, const Argument& y);
/// Has the sign of `y`.
Value remainder(const Argument& x, const Argument& y);
/// Has the sign of `x`.
Value fmod(const Argument& x, const Argument& y);
/// To the nearest integer, and to the even one at a tie.
Value round(Value x);

// attention.cpp
struct AttentionOptions {
  Value attn_mask;  ///< Added to the scores, or if boolean, true where a query may attend.
  bool is_causal = false;
  std::optional<double> scale;
  bool enable_gqa = false;
  double dropout_p = 0;
  /// Set if `dropout_p` is above 0: makes that share of its operand's elements zero.
  std::function<Value(Value)> dropout;
};

/// A query that may attend to no key gives zeros.
Value scaled_dot_product_attention(Value query, Value key, Value value, const AttentionOptions& options);

}  // namespace gradplan::ops
