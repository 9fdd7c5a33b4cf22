#include "passes/padding/padded.h"

#include <cmath>
#include <ranges>

#include "ir/axes.h"
#include "ir/indexing.h"
#include "ir/tensor.h"
#include "passes/padding/pad_axes.h"

namespace gradplan::passes {
namespace {

using namespace ir;

bool is_one(const Series& series) { return is_fixed(series) && series[0] == 1; }

Series times(Series a, const Series& b) {
  std::ranges::transform(a, b, a.begin(), std::multiplies());
  return a;
}

std::optional<Series> exact_quotient(Series a, const Series& b) {
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] % b[i] != 0) return std::nullopt;
    a[i] /= b[i];
  }
  return a;
}

Series product_of(const Factors& factors) {
  return std::accumulate(factors.begin() + 1, factors.end(), factors[0], times);
}

Shape bounds_of(const Factors& factors) {
  Shape shape;
  for (const Series& factor : factors) shape.push_back(factor[0]);
  return shape;
}

/// Takes the innermost factors that make up `length`, if no element has to move for that.
std::optional<Factors> split_off(Factors& factors, Series length) {
  Factors taken{Series(length.size(), 1)};
  while (!is_one(length)) {
    if (const std::optional<Series> rest = exact_quotient(length, factors.back())) {
      taken.insert(taken.begin() + 1, factors.back());
      factors.pop_back();
      length = *rest;
      continue;
    }
    const std::optional<Series> outer = exact_quotient(factors.back(), length);
    if (!outer || !is_fixed(length)) return std::nullopt;
    factors.back() = *outer;
    taken[0] = length;
    break;
  }
  return normalized(taken);
}

/// A run of a reshape's axes, and the run of its result's that holds the same elements.
struct Group {
  PaddedAxis merged{.factors = {}, .is_uniform = true};
  Factors lengths;
};

std::vector<Group> groups_of(const std::vector<PaddedAxis>& axes, const std::vector<Series>& lengths) {
  const Series one(lengths[0].size(), 1);
  std::vector<Group> groups;
  size_t from = 0;
  for (size_t to = 0; to < lengths.size();) {
    Group& group = groups.emplace_back();
    group.merged.factors = {one};
    Series wanted = one;
    Series found = one;
    do {
      // The bounds are the largest lengths, so they tell which side is behind.
      if (group.lengths.empty() || (to < lengths.size() && (wanted[0] <= found[0] || from == axes.size()))) {
        group.lengths.push_back(lengths[to++]);
        wanted = times(wanted, group.lengths.back());
      } else {
        const PaddedAxis& axis = axes.at(from++);
        std::ranges::copy(axis.factors, std::back_inserter(group.merged.factors));
        group.merged.is_uniform &= axis.is_uniform || is_one(product_of(axis.factors));
        found = times(found, product_of(axis.factors));
      }
    } while (wanted != found);
    group.merged.factors = normalized(group.merged.factors);
  }
  return groups;
}

}  // namespace

Factors normalized(const Factors& factors) {
  Factors result{factors[0]};
  for (const Series& factor : factors | std::views::drop(1)) {
    if (is_fixed(factor) || is_one(result.back())) {
      result.back() = times(result.back(), factor);
    } else {
      result.push_back(factor);
    }
  }
  return result;
}

Value take(Value x, int64_t axis, Value positions) {
  Shape shape = x.shape();
  shape[axis] = positions.shape()[0];
  return gather(x, broadcast(positions, shape, {axis}), axis);
}

Padding::Padding(const std::vector<Series>& sizes, Values values)
    : sizes_(sizes), values_(std::move(values)) {
  for (const Series& size : sizes) fitter_.add_size(size);
}

Formula Padding::formula_of(const Series& series) {
  const std::optional<Formula> formula = fitter_.fit(series);
  if (!formula) refuse_padding(*op_, "a length follows no known formula of them");
  if (!fitter_.doubt().empty()) throw TooFewSamples(op_->location, fitter_.doubt());
  return *formula;
}

Value Padding::build(const Formula& formula) const {
  const auto leaf = [&](Formula::Kind kind, int64_t number) {
    if (kind == Formula::Kind::size) return values_[number];
    return constant(values_[0].builder(), values_[0].type(), Scalar{.integer = number});
  };
  return formula.fold<Value>(leaf, [](Formula::Kind kind, Value a, Value b) {
    return binary(kind == Formula::Kind::quotient ? kFloorDiv
                  : kind == Formula::Kind::sum    ? kAdd
                                                  : kMul,
                  a, b);
  });
}

void Padding::admit(const Series& length) {
  if (is_fixed(length) || !admitted_.insert(length).second) return;
  const Formula formula = formula_of(length);
  Ints corner(sizes_.size());
  for (size_t bits = 0; bits < size_t{1} << sizes_.size(); ++bits) {
    for (size_t i = 0; i < corner.size(); ++i)
      corner[i] = (bits >> i & 1) != 0 ? sizes_[i][0] : std::ranges::min(sizes_[i]);
    if (const int64_t there = formula.evaluate(corner); there < 1 || there > length[0])
      refuse_padding(*op_, "an axis grows as they shrink");
  }
}

Value Padding::number(const Series& series, const TensorType& type) {
  return broadcast(convert(build(formula_of(series)), type.dtype), type.shape, {});
}

Value Padding::number(const std::vector<double>& numbers, const TensorType& type) {
  const auto is_whole = [](double x) { return std::abs(x) < 0x1p53 && x == std::floor(x); };
  if (std::ranges::all_of(numbers, is_whole)) {
    const Series whole(numbers.begin(), numbers.end());
    if (fitter_.fit(whole)) return number(whole, type);
  }
  const std::optional<RealFormula> formula = fitter_.fit(numbers);
  if (!formula) refuse_padding(*op_, "a number follows no known formula of them");
  const auto raised = [](Value x, double power) {
    if (std::abs(power) != 1) x = sqrt(x);
    return power < 0 ? 1.0 / x : x;
  };
  const Value base = raised(convert(build(formula->base), DType::f64), formula->power);
  const Value value = raised(base * formula->scale + formula->offset, formula->root);
  return broadcast(convert(value, type.dtype), type.shape, {});
}

Value Padding::positions(int64_t count) const { return iota(values_[0].builder(), {DType::i64, {count}}, 0); }

Value Padding::is_element(const Factors& factors) {
  const Shape shape = bounds_of(factors);
  const TensorType type{position_type(element_count(shape)), shape};
  Value inside;
  for (int64_t i = 0; i < std::ssize(factors); ++i) {
    if (is_fixed(factors[i])) continue;
    const Value is_before_end = lt(iota(values_[0].builder(), type, i), number(factors[i], type));
    inside = inside ? inside & is_before_end : is_before_end;
  }
  return reshape(inside, {element_count(shape)});
}

Value Padding::place_of(Value numbers, const Factors& factors) {
  Value place = full_like(numbers, 0);
  double stride = 1;
  for (const Series& factor : factors | std::views::drop(1) | std::views::reverse) {
    const Value length = number(factor, numbers.type());
    const Value outer = floor_div(numbers, length);
    place = place + (numbers - outer * length) * stride;
    numbers = outer;
    stride *= static_cast<double>(factor[0]);
  }
  return place + numbers * stride;
}

Padded Padding::filled(Padded x, const Ints& axes, double fill) {
  if (x.is_zeroed && fill == 0) return x;
  Value inside;
  for (const int64_t axis : axes) {
    if (!x.axes[axis].varies()) continue;
    const Value along = broadcast(is_element(x.axes[axis].factors), x.value.shape(), {axis});
    inside = inside ? inside & along : along;
    x.axes[axis].is_uniform = false;
  }
  return inside ? Padded{select(inside, x.value, fill), x.axes} : x;
}

Padded Padding::zeroed(Padded x) {
  x = filled(x, axis_range(0, x.value.rank()), 0);
  x.is_zeroed = true;
  return x;
}

Padded Padding::refactored(Padded x, int64_t axis, const Factors& factors) {
  PaddedAxis& own = x.axes[axis];
  if (own.factors != factors && !own.is_uniform) {
    const TensorType type{DType::i64, bounds_of(factors)};
    Value numbers = iota(x.value.builder(), type, 0);
    for (int64_t i = 1; i < type.rank(); ++i)
      numbers = numbers * number(factors[i], type) + iota(x.value.builder(), type, i);
    x.value = take(x.value, axis, place_of(reshape(numbers, {type.elements()}), own.factors));
    x.is_zeroed = false;
  }
  own.factors = factors;
  return x;
}

Padded Padding::compact(const Padded& x, int64_t axis) {
  return refactored(x, axis, {product_of(x.axes[axis].factors)});
}

Padded Padding::compact(Padded x) {
  for (int64_t axis = 0; axis < x.value.rank(); ++axis) x = compact(x, axis);
  return x;
}

Padded Padding::reshaped(Padded x, const std::vector<Series>& lengths) {
  const std::vector<Group> groups = groups_of(x.axes, lengths);
  const Value whole = x.value;
  Shape grouped;
  x.axes.clear();
  for (const Group& group : groups) {
    x.axes.push_back(group.merged);
    grouped.push_back(product_of(group.lengths)[0]);
  }
  x.value = reshape(whole, grouped);
  const Value unmoved = x.value;

  std::vector<PaddedAxis> axes;
  for (int64_t index = 0; index < std::ssize(groups); ++index) {
    const auto& [merged, own_lengths] = groups[index];
    Factors rest = merged.factors;
    std::vector<PaddedAxis> parts;
    for (const Series& length : own_lengths | std::views::reverse) {
      const std::optional<Factors> factors = split_off(rest, length);
      if (!factors) break;
      parts.insert(parts.begin(), {*factors, merged.is_uniform});
    }
    if (parts.size() < own_lengths.size()) {
      x = refactored(x, index, normalized(own_lengths));
      parts.clear();
      for (const Series& length : own_lengths) parts.push_back({{length}, merged.is_uniform});
    }
    std::ranges::copy(parts, std::back_inserter(axes));
  }
  return {reshape(x.value == unmoved ? whole : x.value, bounds_of(lengths)), axes, x.is_zeroed};
}

Value where(Value flag, Value if_true, const Operand& if_false) {
  return select(broadcast(flag, if_true.shape(), {}), if_true, if_false);
}

}  // namespace gradplan::passes
