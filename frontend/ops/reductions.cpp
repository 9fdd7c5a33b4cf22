#include "frontend/ops/reductions.h"

#include <cmath>
#include <limits>

#include "frontend/ops/arguments.h"

namespace gradplan::ops {
namespace {

using Reducer = std::function<Value(Value, const Ints& axes)>;

Value reduce(const char* name, Value x, const Dims& dims, const Reducer& reducer) {
  const Ints axes = Checker(name, x).axes(dims.dim, x.rank());
  const Value reduced = reducer(x, axes);
  if (!dims.keepdim) return reduced;
  Shape shape = x.shape();
  for (const int64_t axis : axes) shape[axis] = 1;
  return ir::reshape(reduced, shape);
}

Value reduce_floats(const char* name, Value x, const Dims& dims, const Reducer& reducer) {
  Checker(name, x).floating(x);
  return reduce(name, x, dims, reducer);
}

Value ordered(Value x) { return x.dtype() == DType::boolean ? ir::convert(x, DType::u8) : x; }

double count_of(Value x, const Ints& axes) {
  return static_cast<double>(element_count(ir::pick(x.shape(), axes)));
}

double degrees_of_freedom(Value x, const Ints& axes, double correction) {
  return std::max(0.0, count_of(x, axes) - correction);
}

Value p_norm(Value x, const Ints& axes, double p) {
  if (p == 2) return ir::vector_norm(x, axes);
  if (p == 0) return ir::reduce_sum(ir::convert(ir::ne(x, 0.0), x.dtype()), axes);
  const Value size = ir::abs(x);
  if (p == 1) return ir::reduce_sum(size, axes);
  if (std::isinf(p)) return p > 0 ? ir::reduce_max(size, axes) : ir::reduce_min(size, axes);
  // A power's derivative may be infinite at zero, where the norm's is taken to be zero.
  const auto power = [](Value base, double exponent) {
    const Value zero = ir::eq(base, 0.0);
    return ir::select(zero, std::pow(0.0, exponent), ops::pow(ir::select(zero, 1.0, base), exponent));
  };
  return power(ir::reduce_sum(power(size, p), axes), 1 / p);
}

Value position_of_largest(const char* name, Value x, const Dims& dims) {
  Checker(name, x)(dims.dim.size() <= 1, "takes one dim, but has {}", dims.dim.size());
  return reduce(name, x, dims, [](Value in, const Ints& axes) {
    return axes.size() == 1 ? ir::argmax(in, axes[0])
                            : ir::argmax(ir::reshape(in, {in.type().elements()}), 0);
  });
}

/// The elements at `positions`, which has a size of one in `dim`.
Selection selected(Value x, int64_t dim, Value positions, bool keepdim) {
  const Value values = ops::gather(x, dim, positions);
  if (keepdim) return {values, positions};
  return {ops::squeeze(values, {dim}), ops::squeeze(positions, {dim})};
}

}  // namespace

Value sum(Value x, const Dims& dims) {
  return reduce("sum", is_float(x.dtype()) ? x : ir::convert(x, DType::i64), dims, ir::reduce_sum);
}

Value mean(Value x, const Dims& dims) { return reduce_floats("mean", x, dims, ir::mean); }

Value amax(Value x, const Dims& dims) {
  return ir::convert(reduce("amax", ordered(x), dims, ir::reduce_max), x.dtype());
}

Value amin(Value x, const Dims& dims) {
  return ir::convert(reduce("amin", ordered(x), dims, ir::reduce_min), x.dtype());
}

// The result does not depend on the shift, so no derivative needs to pass through it.
Value logsumexp(Value x, const Dims& dims) {
  return reduce("logsumexp", as_float(x), dims, [](Value in, const Ints& axes) {
    const Value largest = ir::reduce_max(ir::stop_gradient(in), axes);
    const Value shift = ir::select(ops::isfinite(largest), largest, 0.0);
    return ir::log(ir::reduce_sum(ir::exp(in - ir::spread(shift, in.shape(), axes)), axes)) + shift;
  });
}

Value var(Value x, const Dims& dims, double correction) {
  return reduce_floats("var", x, dims, [&](Value in, const Ints& axes) {
    return ir::moments(in, axes).variance * (count_of(in, axes) / degrees_of_freedom(in, axes, correction));
  });
}

// A norm rather than a square root, so that the gradient of a constant tensor is zero.
Value std_dev(Value x, const Dims& dims, double correction) {
  return reduce_floats("std", x, dims, [&](Value in, const Ints& axes) {
    const Value centered = in - ir::spread(ir::mean(in, axes), in.shape(), axes);
    return ir::vector_norm(centered, axes) / std::sqrt(degrees_of_freedom(in, axes, correction));
  });
}

Value norm(Value x, const Dims& dims, double p) {
  return reduce_floats("norm", x, dims, [&](Value in, const Ints& axes) { return p_norm(in, axes, p); });
}

Value argmax(Value x, const Dims& dims) { return position_of_largest("argmax", ordered(x), dims); }

// Flipping an integer's bits reverses the order and cannot overflow.
Value argmin(Value x, const Dims& dims) {
  return position_of_largest("argmin", is_float(x.dtype()) ? -x : ~ordered(x), dims);
}

Value nansum(Value x, const Dims& dims) { return ops::sum(ir::select(ops::isnan(x), 0.0, x), dims); }
Value count_nonzero(Value x, const Dims& dims) { return ops::sum(ir::convert(x, DType::boolean), dims); }
Value any(Value x, const Dims& dims) { return ops::amax(ir::convert(x, DType::boolean), dims); }
Value all(Value x, const Dims& dims) { return ops::amin(ir::convert(x, DType::boolean), dims); }

Selection kthvalue(Value x, int64_t k, int64_t dim, bool keepdim) {
  if (x.rank() == 0) return ops::min_dim(x, dim, keepdim);
  return selected(x, dim, ops::narrow(ops::topk(x, k, dim, false).indices, dim, k - 1, 1), keepdim);
}

Selection median_dim(Value x, int64_t dim, bool keepdim) {
  if (x.rank() == 0) return ops::min_dim(x, dim, keepdim);
  const int64_t size = x.shape()[Checker("median", x).axis(dim, x.rank())];
  const Value middle = kthvalue(x, (size + 1) / 2, dim, true).indices;
  const Dims along{.dim = {dim}, .keepdim = true};
  const Value is_nan = ops::isnan(x);
  const Value first_nan = ops::argmax(is_nan, along);
  return selected(x, dim, ir::select(ops::any(is_nan, along), first_nan, middle), keepdim);
}

Value median(Value x) {
  const Value middle = median_dim(ops::flatten(ops::detach(x), 0, -1), 0, false).values;
  if (!is_float(x.dtype())) return middle;
  const Value chosen = ops::eq(x, middle) | ops::isnan(x);
  return ops::amax(ir::select(chosen, x, -std::numeric_limits<double>::infinity()), {});
}

}  // namespace gradplan::ops
