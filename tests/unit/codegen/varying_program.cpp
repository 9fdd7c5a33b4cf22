#include "tests/unit/codegen/varying_program.h"

#include <deque>
#include <limits>
#include <numeric>

#include "driver/driver.h"
#include "ir/axes.h"
#include "ir/conditions.h"
#include "ir/indexing.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "ir/text/text.h"
#include "passes/padding/pad_axes.h"
#include "support/random.h"

namespace gradplan::test {
namespace {

using namespace ir;
using passes::Series;

constexpr int64_t kMostElements = 6000;
constexpr int64_t kIndexLimit = 8;  // as the reference draws them

/// One value in each of the functions, which are built side by side.
struct Row {
  Values values;

  int64_t rank() const { return values[0].rank(); }
  Series length(int64_t axis) const {
    Series series;
    for (const Value value : values) series.push_back(value.shape()[axis]);
    return series;
  }
  int64_t least(int64_t axis) const { return std::ranges::min(length(axis)); }
};

class Generator {
 public:
  Generator(Module& module, const std::vector<Series>& sizes, uint64_t seed)
      : sizes_(sizes), random_(seed, "varying") {
    for (size_t i = 0; i < sizes[0].size(); ++i) builders_.emplace_back(module.add_function("step"));
  }

  void build() {
    const Row first = new_input({sizes_[0], any_length(), fixed(2 + below(3))});
    Row x = first;
    std::vector<Row> kept;
    for (int64_t steps = 3 + below(6); steps > 0; --steps) {
      const Row next = step(x);
      if (next.rank() == 0 || next.rank() > 4 || next.values[0].type().elements() > kMostElements) continue;
      if (below(4) == 0) kept.push_back(x);
      x = next;
    }
    const Row weights = like(x);
    const std::vector<Row> inputs = inputs_;
    const int64_t order = below(3);
    for (size_t i = 0; i < builders_.size(); ++i) {
      Values sources;
      for (const Row& each : inputs) sources.push_back(each.values[i]);
      output("result", x.values[i]);
      for (size_t k = 0; k < kept.size(); ++k) output(fmt::format("kept{}", k), kept[k].values[i]);
      Values gradients = order > 0 ? grad({x.values[i]}, sources, {weights.values[i]}) : Values();
      if (order > 1) gradients = grad({gradients[0]}, sources, {tanh(gradients[0])});
      for (size_t k = 0; k < gradients.size(); ++k) output(fmt::format("gradient{}", k), gradients[k]);
    }
  }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_.below(limit)); }
  Series fixed(int64_t length) const { return Series(builders_.size(), length); }
  Series any_length() { return below(3) == 0 ? fixed(2 + below(3)) : sizes_[below(2)]; }

  Row each(const std::function<Value(size_t)>& make) const {
    Row row;
    for (size_t i = 0; i < builders_.size(); ++i) row.values.push_back(make(i));
    return row;
  }
  Row map(const Row& x, const std::function<Value(Value)>& make) const {
    return each([&](size_t i) { return make(x.values[i]); });
  }

  Row new_input(const std::vector<Series>& lengths, DType dtype = DType::f32) {
    const std::string name = fmt::format("input{}", count_++);
    Row row = each([&](size_t i) {
      Shape shape;
      for (const Series& length : lengths) shape.push_back(length[i]);
      return input(builders_[i], name, {dtype, shape});
    });
    if (dtype == DType::f32) inputs_.push_back(row);
    return row;
  }

  static std::vector<Series> lengths_of(const Row& x) {
    std::vector<Series> lengths;
    lengths.reserve(x.rank());
    for (int64_t axis = 0; axis < x.rank(); ++axis) lengths.push_back(x.length(axis));
    return lengths;
  }

  /// An input with its shape, or with another length along one axis.
  Row like(const Row& x, int64_t axis = -1, const Series& length = {}, DType dtype = DType::f32) {
    std::vector<Series> lengths = lengths_of(x);
    if (axis >= 0) lengths[axis] = length;
    return new_input(lengths, dtype);
  }

  Row step(const Row& x) {
    const int64_t axis = below(x.rank());
    switch (below(6)) {
      case 0: return regroup(x, axis);
      case 1: return move(x, axis);
      case 2: return reduce(x, axis);
      case 3: return multiply(x, axis);
      case 4: return index(x, axis);
      default: return mix(x, axis);
    }
  }

  Row regroup(const Row& x, int64_t axis) {
    Ints order = axis_range(0, x.rank());
    std::swap(order[axis], order[below(x.rank())]);
    const int64_t kind = below(4);
    if (kind == 0 || axis + 1 == x.rank()) return map(x, [&](Value v) { return transpose(v, order); });
    Row merged = map(x, [&](Value v) {
      Shape shape = v.shape();
      shape[axis] *= shape[axis + 1];
      shape.erase(shape.begin() + axis + 1);
      return reshape(v, shape);
    });
    if (kind == 1) return merged;
    const Row mixed = step_in_place(merged, axis);
    return each([&](size_t i) {
      Shape shape = x.values[i].shape();
      if (kind == 3) std::swap(shape[axis], shape[axis + 1]);
      return reshape(mixed.values[i], shape);
    });
  }

  Row move(const Row& x, int64_t axis) {
    const int64_t kind = below(7);
    const Row other = kind == 0 ? like(x, axis, any_length()) : x;
    const int64_t stride = 1 + below(3);
    if (kind == 0 || x.least(axis) < 4)
      return each([&](size_t i) { return concat({other.values[i], x.values[i], other.values[i]}, axis); });
    return each([&](size_t i) {
      const Value v = x.values[i];
      const int64_t size = v.shape()[axis];
      const auto only = [&](int64_t count) {
        Ints counts(v.rank(), 0);
        counts[axis] = count;
        return counts;
      };
      switch (kind) {
        case 1: return slice_axis(v, axis, 1, size, stride);
        case 2: return slice_axis(v, axis, size - 2, size);
        case 3: return slice_axis(v, axis, 0, size - 1);
        case 4: return pad(v, only(1), only(2), only(stride - 1), 0.5);
        case 5: return pad(v, only(sizes_[1][i]), only(0), only(0), -1);
        default: return window(v, axis, 2, stride);
      }
    });
  }

  Row reduce(const Row& x, int64_t axis) {
    const Ints axes = below(2) == 0 ? Ints{axis} : other_axes(x.rank(), {axis});
    const int64_t kind = below(7);
    if (axes.empty()) return x;
    return map(x, [&](Value v) {
      const auto count = static_cast<double>(element_count(pick(v.shape(), axes)));
      switch (kind) {
        case 0: return mean(v, axes);
        case 1: return v - spread(reduce_max(v, axes), v.shape(), axes);
        case 2: return reduce_min(v, axes);
        case 3: return normalize(v, axes, 0.1);
        case 4: return vector_norm(v, axes) / std::sqrt(count);
        case 5: return moments(v, axes).variance * (count / (count + 1));
        default: return v + spread(convert(argmax(v, axis), DType::f32), v.shape(), {axis}) * 0.1;
      }
    });
  }

  Row multiply(const Row& x, int64_t axis) {
    const int64_t kind = below(4);
    if (kind == 0 && x.rank() >= 3 && passes::is_fixed(x.length(x.rank() - 1))) return attend(x);
    if (kind == 1 && x.rank() >= 3 && x.least(2) >= 3 && x.least(x.rank() - 1) >= 3) return convolve(x);
    const Row weights = new_input({x.length(axis), any_length()});
    const std::string letters = std::string("abcd").substr(0, x.rank());
    std::string result = letters;
    result[axis] = 'z';
    const std::string equation = fmt::format("{},{}z->{}", letters, letters[axis], result);
    return each([&](size_t i) { return tanh(dot(x.values[i], weights.values[i], equation) * 0.2); });
  }

  Row attend(const Row& x) {
    const int64_t rows = x.rank() - 2;
    const Row keys = below(2) == 0 ? x : like(x, rows, any_length());
    const Row mask = below(2) == 0 ? like(x, rows + 1, keys.length(rows)) : Row();
    const Row chances = below(3) == 0 ? like(x, rows + 1, keys.length(rows)) : Row();
    const bool causal = below(2) == 0;
    return each([&](size_t i) {
      const Scoring scoring{.mask = mask.values.empty() ? Value() : mask.values[i],
                            .causal = causal,
                            .scale = 0.5,
                            .kept = chances.values.empty() ? Value() : gt(chances.values[i], 0.0)};
      return attention(x.values[i], keys.values[i], tanh(keys.values[i]), scoring);
    });
  }

  Row convolve(const Row& x) {
    const int64_t spatial = x.rank() - 2;
    const ConvGeometry geometry{Ints(spatial, 1 + below(2)), Ints(spatial, 1), Ints(spatial, below(2))};
    if (below(3) == 0)
      return map(x,
                 [&](Value v) { return max_pool(v, Ints(spatial, 2), geometry.stride, geometry.dilation); });
    std::vector<Series> taps(x.rank(), fixed(3));
    taps[1] = x.length(1);
    const Row weight = new_input(taps);
    return each([&](size_t i) {
      Shape shape = x.values[i].shape();
      shape[1] = 3;
      for (int64_t& size : std::span(shape).subspan(2))
        size = (size + 2 * geometry.padding[0] - 3) / geometry.stride[0] + 1;
      return conv(x.values[i], weight.values[i], geometry, shape) * 0.2;
    });
  }

  Row index(const Row& x, int64_t axis) {
    const int64_t kind = below(6);
    if (kind == 0) {
      const bool descending = below(2) == 0;
      const bool takes_all = below(2) == 0;
      return map(x, [&](Value v) {
        return gather(v, argsort(v, axis, takes_all ? v.shape()[axis] : 1, descending), axis);
      });
    }
    const Series count = any_length();
    const Row positions = like(x, axis, count, DType::i64);
    const Row updates = kind > 1 ? like(x, axis, count) : Row();
    return each([&](size_t i) {
      const Value at = positions.values[i];
      check(at, kIndexLimit, {}, "index");
      require(lt(at, static_cast<double>(kIndexLimit)), "too large");
      if (kind == 1) return gather(x.values[i], at, axis);
      const std::array kinds{&kScatterAdd, &kScatterSet, &kScatterMax, &kScatterMin};
      return scatter(*kinds.at(kind - 2), x.values[i], at, updates.values[i], axis);
    });
  }

  Row mix(const Row& x, int64_t axis) {
    const int64_t kind = below(5);
    if (kind > 1 || x.rank() < 2) return step_in_place(x, axis);
    const bool reverse = below(2) == 0;
    return map(x, [&](Value v) {
      const auto body = [](const Values& in) {
        const Value next = tanh(in[0] * 0.5 + softmax(in[1], 0));
        return Values{next, next};
      };
      const Values results = scan(v.builder(), v.shape()[0], {mean(v, {0})}, {v}, body, reverse);
      return kind == 0 ? results[0] : results[1];
    });
  }

  /// One that keeps the shape.
  Row step_in_place(const Row& x, int64_t axis) {
    const int64_t kind = below(8);
    const Row other = kind < 2 ? like(x) : x;
    const bool reverse = below(2) == 0;
    return each([&](size_t i) {
      const Value v = x.values[i];
      Builder& builder = builders_[i];
      switch (kind) {
        case 0: return v * other.values[i];
        case 1: return checkpoint(builder, [&] { return Values{tanh(tanh(v) + other.values[i])}; })[0];
        case 2: return softmax(v, axis);
        case 3: return log_softmax(v, axis) * 0.3;
        case 4: return cumsum(v, axis, reverse) * 0.2;
        case 5: return v + iota(builder, v.type(), axis) / static_cast<double>(v.shape()[axis]);
        case 6: {
          const Value seed = constant(builder, {DType::i64, {}}, 7.0);
          return v * random(seed, seed, 0, v.shape());
        }
        default:  // After a norm, the sign of the mean would be that of a rounding error.
          return cond(
              gt(mean(v, axis_range(0, v.rank())), 0.0123), [&] { return Values{softmax(v, axis)}; },
              [&] { return Values{v * 2.0}; })[0];
      }
    });
  }

  std::vector<Series> sizes_;
  Random random_;
  std::deque<Builder> builders_;
  std::vector<Row> inputs_;
  int count_ = 0;
};

void cut_outputs(Function& padded, const Function& exact) {
  std::map<std::string, Shape> shapes;
  for (const auto& op : exact.body) {
    if (op->is(kOutput)) shapes[op->attributes.text("name")] = op->operands[0].shape();
  }
  rewrite(padded, [&](Rewriter&, const Op& old, const Values& operands) -> std::optional<Values> {
    if (!old.is(kOutput)) return std::nullopt;
    const Shape& shape = shapes.at(old.attributes.text("name"));
    output(old.attributes.text("name"),
           slice(operands[0], Ints(shape.size(), 0), shape, Ints(shape.size(), 1)));
    return Values();
  });
}

}  // namespace

VaryingProgram::VaryingProgram(uint64_t seed) {
  Random random(seed, "sizes");
  sizes_ = {5 + static_cast<int64_t>(random.below(6)), 11 + static_cast<int64_t>(random.below(6))};
  // The bounds come first. The two sizes are never equal, or a reshape that trades them would be left out.
  std::vector<Series> series{{10, 5, 10, 5, 6, 7, 8, 9, 7}, {16, 11, 11, 16, 15, 12, 14, 13, 15}};
  for (size_t i = 0; i < series.size(); ++i) series[i].push_back(sizes_[i]);
  Module samples;
  Generator(samples, series, seed).build();
  Module exact;
  exact.functions.push_back(std::move(samples.functions.back()));
  samples.functions.pop_back();
  exact_ = print(exact, {.locations = false});
  for (const auto& op : samples.functions[0]->body) {
    if (op->is(kInput)) bounds_[op->attributes.text("name")] = op->type();
  }
  for (Series& each : series) each.pop_back();
  try {
    const std::vector<passes::VaryingSize> sizes{{"size0", series[0]}, {"size1", series[1]}};
    Module padded;
    padded.functions.push_back(passes::pad_axes(samples, sizes, driver::Compiler({}).settings()).function);
    cut_outputs(*padded.functions[0], *exact.functions[0]);
    padded_ = print(padded, {.locations = false});
  } catch (const UserError& refusal) {
    fmt::print("Seed {} is not padded: {}\n", seed, refusal.what());
  }
}

Reference VaryingProgram::padded(Reference reference) const {
  for (auto& [name, tensor] : reference.inputs) {
    const double junk = is_float(tensor.type.dtype) ? std::numeric_limits<double>::quiet_NaN() : 1e9;
    Tensor whole(bounds_.at(name), make_scalar(tensor.type.dtype, junk));
    for_each_index(tensor.type.shape, [&](const Ints& at) { whole.at(at) = tensor.at(at); });
    tensor = whole;
  }
  for (size_t i = 0; i < sizes_.size(); ++i)
    reference.inputs[fmt::format("size{}", i)] = Tensor({DType::i64, {}}, {.integer = sizes_[i]});
  return reference;
}

}  // namespace gradplan::test
