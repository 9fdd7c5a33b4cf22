#include "passes/loops/forward_writes.h"

#include <map>

#include "ir/axes.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/loops/repeats.h"
#include "passes/simplify/rules.h"

namespace gradplan::passes {
namespace {

using namespace ir;

Value inner(Value value) { return value.op().operands[0]; }

/// The positions from `start` up to `stop` along an axis.
struct Span {
  int64_t axis = 0;
  int64_t start = 0;
  int64_t stop = 0;

  bool operator==(const Span&) const = default;
};

/// A tensor that has `part` in `span`. Along a span of one position, `part` lacks the axis.
struct Placed {
  Span span;
  Value part;
};

bool is_all_true(Value mask) {
  while (mask.op().def->kind == OpKind::movement && !mask.is(kPad) && !mask.is(kConcat)) mask = inner(mask);
  return is_constant(mask, 1);
}

/// For a slice of a padding with zeros, which only moves its operand along one axis.
std::optional<Placed> as_moved(Value x) {
  if (!x.is(kSlice) || !inner(x).is(kPad)) return std::nullopt;
  const Attributes& cut = x.op().attributes;
  const Attributes& padding = inner(x).op().attributes;
  const Value part = inner(inner(x));
  std::optional<Placed> found;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t start = padding.ints("low")[axis] - cut.ints("start")[axis];
    const int64_t stop = start + part.shape()[axis];
    if (cut.ints("step")[axis] != 1 || padding.ints("interior")[axis] != 0 || start < 0 ||
        stop > x.shape()[axis])
      return std::nullopt;
    if (stop - start == x.shape()[axis]) continue;
    if (found) return std::nullopt;
    found = {{axis, start, stop}, part};
  }
  return padding.real("value") == 0 ? found : std::nullopt;
}

/// What a `select` puts into its last operand, if that is one span.
std::optional<Placed> as_write(const Op& op) {
  if (!op.is(kSelect)) return std::nullopt;
  const Value mask = op.operands[0];
  const Value value = op.operands[1];
  if (const std::optional<Placed> hits = as_moved(mask)) {
    const std::optional<Placed> placed = as_moved(value);
    return is_all_true(hits->part) && placed && placed->span == hits->span ? placed : std::nullopt;
  }
  if (!mask.is(kAnd) || !is_all_true(inner(mask)) || !mask.op().operands[1].is(kEq)) return std::nullopt;
  const Values& compared = mask.op().operands[1].op().operands;
  const bool counts = compared[0].dtype() == DType::i32 || compared[0].dtype() == DType::i64;
  if (!counts || !compared[0].is(kIota) || !compared[1].is(kConstant) || !value.is(kBroadcast))
    return std::nullopt;
  const int64_t axis = compared[0].op().attributes.integer("axis");
  const int64_t start = constant_value(compared[1])->integer;
  const int64_t size = value.shape()[axis];
  if (start < 0 || start >= size || size > INT32_MAX ||
      value.op().attributes.ints("axes") != other_axes(value.rank(), {axis}))
    return std::nullopt;
  return Placed{{axis, start, start + 1}, inner(value)};
}

/// A tensor as pieces of others along one axis, in the new function.
class Patchwork {
 public:
  Patchwork(Value base, int64_t axis) : base_(base), axis_(axis), pieces_{{0, {base, 0}}} {}

  int64_t axis() const { return axis_; }

  void write(const Span& span, Value part) {
    if (span.stop < size()) pieces_.emplace(span.stop, piece_at(span.stop)->second);
    pieces_.erase(pieces_.lower_bound(span.start), pieces_.lower_bound(span.stop));
    Shape shape = base_.shape();
    shape[axis_] = span.stop - span.start;
    pieces_[span.start] = {reshape(part, shape), span.start};
  }

  /// Whether a slice lies within one piece.
  bool holds(const Op& slice) const {
    return piece_at(slice.attributes.ints("start")[axis_]) ==
           piece_at(slice.attributes.ints("stop")[axis_] - 1);
  }

  Value read(const Op& slice) const {
    Ints start = slice.attributes.ints("start");
    Ints stop = slice.attributes.ints("stop");
    const Piece& piece = piece_at(start[axis_])->second;
    start[axis_] -= piece.origin;
    stop[axis_] -= piece.origin;
    return ir::slice(piece.value, start, stop, slice.attributes.ints("step"));
  }

  /// A few writes may be one trip's of a loop, whose trips must stay alike wherever they write.
  bool is_worth_joining() const {
    return std::ssize(pieces_) >= kMinRolledTrips ||
           std::ranges::none_of(pieces_, [&](const auto& piece) { return piece.second.value == base_; });
  }

  Value joined() const {
    Values parts;
    for (auto next = pieces_.begin(); next != pieces_.end();) {
      const auto& [start, piece] = *next++;
      const int64_t stop = next != pieces_.end() ? next->first : size();
      parts.push_back(slice_axis(piece.value, axis_, start - piece.origin, stop - piece.origin));
    }
    return concat(parts, axis_);
  }

 private:
  struct Piece {
    Value value;
    int64_t origin = 0;  ///< Where its first position lies in the whole.
  };
  using Pieces = std::map<int64_t, Piece>;  ///< By where each starts to show.

  int64_t size() const { return base_.shape()[axis_]; }
  Pieces::const_iterator piece_at(int64_t position) const { return std::prev(pieces_.upper_bound(position)); }

  Value base_;
  int64_t axis_;
  Pieces pieces_;
};

class Forwarder {
 public:
  explicit Forwarder(const Function& function) : grad_inputs_(find_grad_inputs(function)) {
    const std::vector<Op*> ops = all_ops(function.body);
    for (const Op* op : ops) {
      for (const Value operand : op->operands) {
        if (const auto known = versions_.find(operand); known != versions_.end())
          known->second.users.push_back(op);
      }
      const std::optional<Placed> write = as_write(*op);
      if (!write) continue;
      const Value value = op->operands[1];
      // No gradient may be taken by a value that the part would go around.
      if (!grad_inputs_.contains(op->result()) && !grad_inputs_.contains(value) &&
          (value.is(kBroadcast) || !grad_inputs_.contains(inner(value))))
        versions_[op->result()].write = *write;
    }
  }

  std::optional<Values> rewrite(Rewriter& rewriter, const Op& old, const Values& operands) {
    if (old.is(kSlice)) {
      const auto source = versions_.find(old.operands[0]);
      if (source == versions_.end() || !source->second.patchwork) return std::nullopt;
      const Value part = source->second.patchwork->read(old);
      --source->second.users_left;
      return Values{part};
    }
    if (!old.is(kSelect) || !versions_.contains(old.result())) return std::nullopt;
    Version& version = versions_[old.result()];
    Patchwork patchwork = take_over(old.operands[2], operands[2], version.write.span.axis);
    patchwork.write(version.write.span, rewriter[version.write.part]);
    const auto needs_a_piece = [&](const Op* user) {
      if (user->is(kSlice)) return patchwork.holds(*user) && !grad_inputs_.contains(user->result());
      return user->is(kSelect) && versions_.contains(user->result()) && user->operands[2] == old.result() &&
             versions_[user->result()].write.span.axis == patchwork.axis();
    };
    if (!std::ranges::all_of(version.users, needs_a_piece))
      return patchwork.is_worth_joining() ? std::optional(Values{patchwork.joined()}) : std::nullopt;
    version.patchwork = std::move(patchwork);
    version.users_left = std::ssize(version.users);
    // The `select` dies, unless a later one stays.
    return std::nullopt;
  }

 private:
  /// The result of a write, in the old function.
  struct Version {
    Placed write;
    std::vector<const Op*> users;
    std::optional<Patchwork> patchwork;  ///< If no user needs the whole.
    int64_t users_left = 0;
  };

  Patchwork take_over(Value old, Value base, int64_t axis) {
    const auto earlier = versions_.find(old);
    if (earlier == versions_.end() || !earlier->second.patchwork) return {base, axis};
    Version& version = earlier->second;
    if (--version.users_left > 0) return *version.patchwork;
    return std::move(*version.patchwork);
  }

  GradInputs grad_inputs_;
  ValueMap<Version> versions_;
};

}  // namespace

void forward_writes(Function& function) {
  if (std::ranges::none_of(all_ops(function.body), [](const Op* op) { return as_write(*op).has_value(); }))
    return;
  remove_dead_ops(function);
  Forwarder forwarder(function);
  rewrite(function, std::bind_front(&Forwarder::rewrite, &forwarder));
}

}  // namespace gradplan::passes
