#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

constexpr int64_t kMaxUnrolledTaps = 9;
constexpr int64_t kMaxTaps = int64_t{1} << 30;

/// `x` with an axis of taps added for each pooled axis.
Value windows_of(const Op& op, Value x) {
  const Ints& size = op.attributes.ints("size");
  const int64_t first = x.rank() - std::ssize(size);
  for (int64_t i = 0; i < std::ssize(size); ++i) {
    x = window(x, first + i, size[i], op.attributes.ints("stride")[i], op.attributes.ints("dilation")[i]);
  }
  return x;
}

Ints tap_axes(const Op& op, Value windows) { return axis_range(op.type().rank(), windows.rank()); }

/// Each tap's row-major position in its window.
Value tap_numbers(const Op& op, Value windows) {
  const Ints& size = op.attributes.ints("size");
  const Value numbers = iota(windows.builder(), {DType::i32, {element_count(size)}}, 0);
  return broadcast(reshape(numbers, size), windows.shape(), tap_axes(op, windows));
}

/// By comparing the taps in turn. That needs no maximum from another computation, so it can be repeated
/// alone.
Value first_largest_tap(const Op& op, Value windows) {
  const Ints taps = tap_axes(op, windows);
  Value best;
  Value chosen = constant(windows.builder(), {DType::i32, op.type().shape}, 0.0);
  double number = 0;
  for_each_index(op.attributes.ints("size"), [&](const Ints& place) {
    Value tap = windows;
    for (size_t i = 0; i < taps.size(); ++i) tap = slice_axis(tap, taps[i], place[i], place[i] + 1);
    tap = reshape(tap, op.type().shape);
    if (best) {
      const Value stays = le(tap, best);
      const Value keeps = stays | ne(best, best);
      chosen = select(keeps, chosen, ++number);
      tap = select(keeps, best, tap);
    }
    best = tap;
  });
  return chosen;
}

Types infer_max_pool(const Op& op) {
  expect_float(op, op.operands[0]);
  TensorType type = op.operands[0].type();
  const int64_t pooled = std::ssize(op.attributes.ints("size"));
  expect(pooled >= 1 && pooled <= type.rank(), op, "cannot pool {} axes of {}", pooled, to_string(type));
  const Ints& size = expect_sizes(op, "size", pooled, 1);
  const Ints& stride = expect_sizes(op, "stride", pooled, 1);
  const Ints& dilation = expect_sizes(op, "dilation", pooled, 1);
  for (int64_t i = 0; i < pooled; ++i) {
    int64_t& extent = type.shape[type.rank() - pooled + i];
    const int64_t span = checked_span(op, size[i], dilation[i]);
    expect(span <= extent, op, "a window that spans {} does not fit in an axis of size {}", span, extent);
    extent = (extent - span) / stride[i] + 1;
  }
  expect(element_count(size) <= kMaxTaps, op, "a window of {} is too large", to_string(size));
  return {type, {element_count(size) <= 256 ? DType::u8 : DType::i32, type.shape}};
}

}  // namespace

// The second result is the chosen tap, which is all that the derivative needs to keep.
const OpDef kMaxPool{
    .name = "max_pool",
    .kind = OpKind::composite,
    .attributes = {{"size", AttributeKind::ints},
                   {"stride", AttributeKind::ints},
                   {"dilation", AttributeKind::ints}},
    .infer = infer_max_pool,
    .body =
        [](const Op& op, const Values& operands) {
          const Value windows = windows_of(op, operands[0]);
          const Ints taps = tap_axes(op, windows);
          const Value largest = reduce_max(windows, taps);
          if (element_count(op.attributes.ints("size")) <= kMaxUnrolledTaps)
            return Values{largest, convert(first_largest_tap(op, windows), op.result(1).dtype())};
          const Value wins = eq(windows, spread(largest, windows.shape(), taps)) | ne(windows, windows);
          const Value first =
              reduce_min(select(wins, tap_numbers(op, windows), static_cast<double>(kMaxTaps)), taps);
          return Values{largest, convert(first, op.result(1).dtype())};
        },
    .jvp =
        [](const Op& op, const Values& tangents) {
          const Value windows = windows_of(op, tangents[0]);
          const Ints taps = tap_axes(op, windows);
          const Value chosen = spread(convert(op.result(1), DType::i32), windows.shape(), taps);
          return Values{reduce_sum(select(eq(chosen, tap_numbers(op, windows)), windows, 0.0), taps),
                        Value()};
        }};

Value max_pool(Value x, const Ints& size, const Ints& stride, const Ints& dilation) {
  return apply(kMaxPool, {x}, {{"size", size}, {"stride", stride}, {"dilation", dilation}});
}

}  // namespace gradplan::ir
