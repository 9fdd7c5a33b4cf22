#include "passes/memory/bands.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/indexing.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/fusion/storage.h"
#include "passes/memory/dimensions.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// An image is cut if it is one part in this many of the largest value, into bands of one in the second.
constexpr int64_t kLargeShare = 8;
constexpr int64_t kBandShare = 64;
// A band has this many rows for each that it shares with the next, at least.
constexpr int64_t kRowsPerSharedRow = 4;
constexpr int64_t kLongAxis = 16;
constexpr size_t kMaxRepeatedOps = 32;

/// Some rows of a value, and of those that it is made from.
class Band {
 public:
  /// `start` is an i32 scalar.
  Band(const Rewriter& rewriter, Value start, int64_t rows)
      : rewriter_(rewriter), start_(start), rows_(rows) {}

  /// Of an old value. Rows outside it are zero.
  Value of(Value image, int64_t axis) {
    if (bytes_behind(image, axis) > image.type().bytes() + image.type().bytes() / 2 ||
        seen_.size() > kMaxRepeatedOps)
      return take_rows(rewriter_[image], axis, start_, rows_);
    const Value rows = compute(image, axis);
    const Value positions = positions_from(start_, rows.shape(), axis);
    return select(ge(positions, 0.0) & lt(positions, static_cast<double>(image.shape()[axis])), rows, 0.0);
  }

 private:
  /// For a cheap op that makes each row from that row of its operands: their axes.
  static std::optional<Ints> axes_through(const Op& op, int64_t axis) {
    if (op.def->kind != OpKind::elementwise && !op.is(kBroadcast) && !op.is(kConcat) && !op.is(kConstant) &&
        !op.is(kResample))
      return std::nullopt;
    for (AxisLink& link : op.def->axes(op)) {
      if (link.result_axis == axis && link.kind == AxisLink::Kind::kept) return std::move(link.operand_axes);
    }
    return std::nullopt;
  }

  /// Whether its rows are quick to pick from its operand, which is no larger.
  static bool enlarges(const Op& op) {
    return op.is(kPad) || (op.is(kResample) && reduction_terms(op) <= kMaxUnrolledTerms &&
                           op.operands[0].type().elements() <= op.type().elements());
  }

  /// What must be stored, if the cheap ops are repeated.
  int64_t bytes_behind(Value value, int64_t axis) {
    if (axis == kWhole || contains(seen_, std::pair(value, axis)) || seen_.size() > kMaxRepeatedOps) return 0;
    seen_.emplace_back(value, axis);
    const Op& op = value.op();
    const std::optional<Ints> axes = axes_through(op, axis);
    if (!axes) return (enlarges(op) ? op.operands[0] : value).type().bytes();
    int64_t bytes = 0;
    for (size_t i = 0; i < op.operands.size(); ++i) bytes += bytes_behind(op.operands[i], (*axes)[i]);
    return bytes;
  }

  Value compute(Value value, int64_t axis) {
    if (axis == kWhole) return rewriter_[value];
    const int64_t known = position_of(seen_, std::pair(value, axis));
    computed_.resize(seen_.size());
    if (computed_[known]) return computed_[known];
    const Op& op = value.op();
    Builder& builder = start_.builder();
    const std::optional<Ints> axes = axes_through(op, axis);
    if (!axes) {
      const Value whole =
          enlarges(op) ? builder.add_like(op, rewriter_.operands_of(op))[0] : rewriter_[value];
      return computed_[known] = take_rows(whole, axis, start_, rows_);
    }
    Values operands;
    for (size_t i = 0; i < op.operands.size(); ++i) operands.push_back(compute(op.operands[i], (*axes)[i]));
    TensorType type = op.type();
    type.shape[axis] = rows_;
    return computed_[known] = builder.add(*op.def, operands, op.attributes,
                                          op.def->declares_type ? std::optional(type) : std::nullopt)[0];
  }

  const Rewriter& rewriter_;
  Value start_;
  int64_t rows_;
  std::vector<std::pair<Value, int64_t>> seen_;  ///< Values, each with its axis.
  Values computed_;                              ///< For each of those.
};

bool is_convolution(const Op& op) { return op.is(kConv) || op.is(kConvInputGrad) || op.is(kConvWeightGrad); }

/// How a convolution's windows move along the axis that is cut.
struct Slide {
  int64_t axis = 0;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t reach = 0;  ///< From a window's first row to its last.
};

/// The batch is best, since its bands share nothing. Else it is the first long axis, or the longest.
Slide slide_of(const Op& op, const Shape& own, int64_t bands) {
  if (own[0] >= std::min(bands, kLongAxis)) return {};
  const int64_t axis = own[2] >= kLongAxis ? 2 : std::max_element(own.begin() + 2, own.end()) - own.begin();
  const ConvGeometry geometry = conv_geometry(op);
  const Shape& weight = op.is(kConvWeightGrad) ? op.type().shape : op.operands[1].shape();
  return {axis, geometry.stride[axis - 2], geometry.padding[axis - 2],
          (weight[axis] - 1) * geometry.dilation[axis - 2]};
}

/// The ops that share one loop.
struct Group {
  std::vector<const Op*> terms;      ///< Convolutions whose results are added up.
  std::vector<const Op*> shrinkers;  ///< Each resamples the result of what comes before.
};

/// The group that ends with `last`. It has no terms if there is none.
Group group_of(const Op& last, const IdTable<int64_t>& uses) {
  Group group;
  const Op* op = &last;
  for (; op->is(kResample) && uses[op->operands[0]] == 1 &&
         op->type().elements() < op->operands[0].type().elements();
       op = &op->operands[0].op())
    group.shrinkers.insert(group.shrinkers.begin(), op);
  const auto is_term = [&](Value x) { return x.is(kConv) && uses[x] == 1; };
  if (op->is(kAdd) && std::ranges::all_of(op->operands, is_term)) {
    group.terms = {&op->operands[0].op(), &op->operands[1].op()};
  } else if (is_convolution(*op) && (op == &last || !op->is(kConvWeightGrad))) {
    group.terms = {op};
  }
  return group;
}

/// What `rows` rows from the i32 scalar `first` on give: those of the result, or a part of a weight's
/// gradient.
Value convolve_band(Rewriter& rewriter, const Op& op, const Slide& slide, Value first, int64_t rows) {
  const bool sums = op.is(kConvWeightGrad);
  const int64_t axis = slide.axis;
  const Value start = op.is(kConvInputGrad)
                          ? first + static_cast<double>(slide.padding - slide.reach)
                          : first * static_cast<double>(slide.stride) - static_cast<double>(slide.padding);
  const Value read =
      Band(rewriter, start, (rows - 1) * slide.stride + slide.reach + 1).of(op.operands[0], axis);
  const Value other = sums ? Band(rewriter, first, rows).of(op.operands[1], axis) : rewriter[op.operands[1]];
  Attributes attributes = op.attributes;
  Ints paddings = attributes.ints("padding");
  if (axis > 0) paddings[axis - 2] = op.is(kConvInputGrad) ? slide.reach : 0;
  attributes.set("padding", paddings);
  TensorType type = op.type();
  if (!sums) type.shape[axis] = rows;
  const Value part = rewriter.builder().add(*op.def, {read, other}, attributes, type)[0];
  part->is_recomputed = op.result()->is_recomputed;
  return part;
}

std::optional<Values> in_bands(Rewriter& rewriter, const Group& group, int64_t largest) {
  const Op& op = *group.terms[0];
  const bool sums = op.is(kConvWeightGrad);
  // The bands of this one do not overlap.
  const TensorType& own = sums ? op.operands[1].type() : op.type();
  int64_t bytes = own.bytes();
  for (const Op* term : group.terms) bytes = std::max(bytes, term->operands[0].type().bytes());
  if (bytes < largest / kLargeShare) return std::nullopt;
  const int64_t bands = ceil_div(bytes, std::max<int64_t>(largest / kBandShare, 1));
  const int64_t axis = slide_of(op, own.shape, bands).axis;
  const int64_t size = own.shape[axis];
  int64_t rows = ceil_div(size, bands);
  for (const Op* term : group.terms) {
    const Slide slide = slide_of(*term, own.shape, bands);
    if ((term->is(kConvInputGrad) && slide.stride > 1) || size > INT32_MAX / 4 / slide.stride ||
        slide.reach + std::abs(slide.padding) > INT32_MAX / 4)
      return std::nullopt;
    rows = std::max(rows, ceil_div(kRowsPerSharedRow * slide.reach, slide.stride));
  }
  const int64_t trips = ceil_div(size, rows);
  const auto mixes_rows = [&](const Op* each) { return each->attributes.integer("axis") == axis; };
  if (trips < 2 || std::ranges::any_of(group.shrinkers, mixes_rows)) return std::nullopt;

  Builder& builder = rewriter.builder();
  builder.location = op.location;
  const auto body = [&](const Values& arguments) {
    const Value first = reshape(arguments.back(), {}) * static_cast<double>(rows);
    Value total = sums ? arguments[0] : Value();
    for (const Op* term : group.terms) {
      const Value part = convolve_band(rewriter, *term, slide_of(*term, own.shape, bands), first, rows);
      total = total ? total + part : part;
    }
    for (const Op* shrinker : group.shrinkers) total = builder.add_like(*shrinker, {total})[0];
    return Values{total};
  };
  const Value numbers = iota(builder, {DType::i32, {trips}}, 0);
  if (sums) return chunked(builder, trips, {constant(builder, op.type(), 0.0)}, {numbers}, {0}, body);
  return Values{slice_axis(chunked(builder, trips, {}, {numbers}, {0, axis}, body)[0], axis, 0, size)};
}

}  // namespace

void cut_into_bands(Function& function, const Settings& settings) {
  if (!settings.memory.cuts_finely) return;
  const std::vector<Op*> ops = all_ops(function.body);
  if (std::ranges::none_of(ops, [](const Op* op) { return is_convolution(*op); })) return;
  const IdSet stored = choose_stored_values(function, settings.traits);
  IdTable<int64_t> uses(function);
  int64_t largest = 0;
  for (const Op* op : ops) {
    for (const Value operand : op->operands) ++uses[operand];
    for (const Value result : op->all_results()) {
      if (stored.contains(result) && !op->is(kRead)) largest = std::max(largest, result.type().bytes());
    }
  }
  // Each op of a group gets a loop that ends with it, and all but the last of those die.
  rewrite(function, [&](Rewriter& rewriter, const Op& old, const Values&) {
    const Group group = group_of(old, uses);
    return group.terms.empty() ? std::nullopt : in_bands(rewriter, group, largest);
  });
}

}  // namespace gradplan::passes
