#include "passes/lower/mask_bands.h"

#include <algorithm>
#include <cmath>

#include "ir/axes.h"
#include "ir/ops.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// Bounds the search, whose paths may meet.
constexpr int kMaxVisits = 512;
// With smaller numbers, no sum on the way overflows.
constexpr int64_t kMaxOffset = 1 << 20;

/// row * `rows` + column * `columns` + `offset`
struct Line {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t offset = 0;

  Line plus(const Line& other, int64_t times) const {
    return {rows + times * other.rows, columns + times * other.columns, offset + times * other.offset};
  }
};

/// For each axis of a value, the position that the mask's element reads, if that is known.
using Place = std::vector<std::optional<Line>>;

constexpr Band kNowhere{Band::kFar, -Band::kFar};

Band both(Band a, Band b) {
  const Band common{std::max(a.low, b.low), std::min(a.high, b.high)};
  return common.low <= common.high ? common : kNowhere;
}
Band either(Band a, Band b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

/// The place in a view's operand, or nothing for any other op.
std::optional<Place> behind(const Op& op, Place at) {
  if (op.is(kBroadcast)) return pick(at, op.attributes.ints("axes"));
  if (op.is(kTranspose)) return pick(at, inverse_permutation(op.attributes.ints("permutation")));
  if (op.is(kSlice)) {
    for (size_t i = 0; i < at.size(); ++i) {
      const Line start{.offset = op.attributes.ints("start")[i]};
      at[i] =
          at[i] && op.attributes.ints("step")[i] == 1 ? std::optional(start.plus(*at[i], 1)) : std::nullopt;
    }
    return at;
  }
  if (!op.is(kReshape)) return std::nullopt;
  // An axis keeps its position if it keeps its size and its stride.
  const Shape& source = op.operands[0].shape();
  const Ints strides = row_major_strides(op.type().shape);
  const Ints source_strides = row_major_strides(source);
  Place from(source.size());
  for (size_t i = 0; i < source.size(); ++i) {
    for (size_t j = 0; j < at.size(); ++j) {
      if (source[i] == op.type().shape[j] && source_strides[i] == strides[j]) from[i] = at[j];
    }
  }
  return from;
}

class Search {
 public:
  /// Where a boolean may be `wanted`, or with no such wish, where a float may be above -inf.
  Band where(Value x, const Place& at, std::optional<bool> wanted) {
    const Op& op = x.op();
    if (++visits_ > kMaxVisits) return {};
    if (const std::optional<Scalar> value = constant_value(x))
      return (wanted ? (value->integer != 0) == *wanted : value->real != -HUGE_VAL) ? Band() : kNowhere;
    if (const std::optional<Place> from = behind(op, at)) return where(op.operands[0], *from, wanted);
    const auto operand = [&](size_t i, std::optional<bool> wish) { return where(op.operands[i], at, wish); };
    if (op.is(kSelect))
      return either(both(operand(0, true), operand(1, wanted)), both(operand(0, false), operand(2, wanted)));
    if (!wanted) {
      if (op.is(kConvert) && is_float(op.operands[0].dtype())) return operand(0, wanted);
      return op.is(kAdd) ? both(operand(0, wanted), operand(1, wanted)) : Band();
    }
    if (op.is(kNot)) return operand(0, !*wanted);
    if (op.is(kAnd) || op.is(kOr))
      return (op.is(kAnd) == *wanted ? both : either)(operand(0, wanted), operand(1, wanted));
    return op.is(kLe) || op.is(kLt) ? compared(op, at, *wanted) : Band();
  }

 private:
  Band compared(const Op& op, const Place& at, bool wanted) {
    const std::optional<Line> left = line_of(op.operands[0], at);
    const std::optional<Line> right = line_of(op.operands[1], at);
    if (!left || !right) return {};
    // The comparison has the wanted result just where this is at most zero.
    Line excess = wanted ? left->plus(*right, -1) : right->plus(*left, -1);
    excess.offset += op.is(kLt) == wanted ? 1 : 0;
    if (excess.columns == 1 && excess.rows == -1) return {.high = -excess.offset};
    return excess.columns == -1 && excess.rows == 1 ? Band{.low = excess.offset} : Band();
  }

  std::optional<Line> line_of(Value x, const Place& at) {
    const Op& op = x.op();
    if (++visits_ > kMaxVisits || (x.dtype() != DType::i64 && x.dtype() != DType::i32)) return std::nullopt;
    if (const std::optional<Scalar> value = constant_value(x)) {
      const bool is_small = value->integer > -kMaxOffset && value->integer < kMaxOffset;
      return is_small ? std::optional(Line{.offset = value->integer}) : std::nullopt;
    }
    if (op.is(kIota)) {
      const int64_t axis = op.attributes.integer("axis");
      return x.shape()[axis] < kMaxOffset ? at[axis] : std::nullopt;
    }
    if (const std::optional<Place> from = behind(op, at)) return line_of(op.operands[0], *from);
    if (op.is(kConvert)) return line_of(op.operands[0], at);
    if (!op.is(kAdd) && !op.is(kSub)) return std::nullopt;
    const std::optional<Line> first = line_of(op.operands[0], at);
    const std::optional<Line> second = line_of(op.operands[1], at);
    return first && second ? std::optional(first->plus(*second, op.is(kAdd) ? 1 : -1)) : std::nullopt;
  }

  int visits_ = 0;
};

}  // namespace

Band open_band(Value mask) {
  Place at(mask.rank());
  at[mask.rank() - 2] = {.rows = 1};
  at.back() = {.columns = 1};
  return Search().where(mask, at, std::nullopt);
}

}  // namespace gradplan::passes
