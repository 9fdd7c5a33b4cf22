#include "passes/loops/roll_loops.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/indexing.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/loops/repeats.h"
#include "passes/loops/slices.h"
#include "support/module_name.h"

namespace gradplan::passes {
namespace {

using namespace ir;
using enum Repeat::Input::Kind;

/// Where an op of the loop's body comes from. If that differs between trips, it is the first trip's line, and
/// the node tells how far the others reach.
Location location_in_loop(const Repeat& repeat, int64_t position) {
  Location location = repeat.at(0, position).location;
  Location last = repeat.at(repeat.trips - 1, position).location;
  if (location == last) return location;
  for (Location* each : {&location, &last}) {
    if (!module_of(*each).empty()) set_module(*each, "");
  }
  if (location.node != last.node) {
    location.node = fmt::format("{} to {}", location.node, last.node);
  } else if (location != last) {
    location.node += fmt::format("{}repeated up to {}", location.node.empty() ? "" : ", ",
                                 to_string(Location{last.file == location.file ? "" : last.file, last.line}));
  }
  return location;
}

/// Builds the `scan` for one repeat.
class Roller {
 public:
  /// `last_uses` gives the place, among `positions`, of each value's last use.
  Roller(Rewriter& outer, const Repeat& repeat, const std::unordered_map<const Op*, int64_t>& positions,
         const ValueMap<int64_t>& last_uses)
      : outer_(outer), builder_(outer.builder()), repeat_(repeat), positions_(positions) {
    for (const Repeat::Input& input : repeat.inputs) {
      if (input.kind == carried)
        carried_.push_back({input.by_trip[1], outer[input.by_trip[0]], in_trip(1, input.by_trip[1])});
      if (input.kind == row) rows_.push_back(stack_rows(input));
      if (input.kind == number) rows_.push_back(stack_numbers(input));
    }
    for (const Repeat::Varying& each : repeat.varying) rows_.push_back(stack_varying(each));
    find_results(last_uses);
  }

  /// Gives the new value of each of the repeat's values that is used after it.
  void build(ValueMap<Value>& replacements) {
    Values initial;
    for (const Carried& each : carried_) initial.push_back(each.initial);
    const Values results = scan(builder_, repeat_.trips, initial, rows_,
                                [&](const Values& arguments) { return body(arguments); });
    for (const Value value : used_later_) {
      const Value model = in_trip(1, value);
      const int64_t stack = position_of(stacked_, model);
      if (stack == std::ssize(stacked_)) {
        replacements[value] = results[find_carried(model)];
        continue;
      }
      const int64_t trip = trip_of(value);
      replacements[value] =
          reshape(slice_axis(results[carried_.size() + stack], 0, trip, trip + 1), value.shape());
    }
  }

 private:
  struct Carried {
    Value argument;  ///< What the model uses, if anything.
    Value initial;
    Value next;
  };

  int64_t offset_of(const Op& op) const { return positions_.at(&op) - positions_.at(repeat_.ops[0]); }
  int64_t trip_of(Value value) const { return offset_of(value.op()) / repeat_.period(); }
  Value in_trip(int64_t trip, Value value) const {
    return repeat_.at(trip, offset_of(value.op()) % repeat_.period())
        .result(value.operator->() - value.op().results.data());
  }
  int64_t find_carried(Value next) const {
    return std::ranges::find(carried_, next, &Carried::next) - carried_.begin();
  }

  bool slices_an_invariant(const Op& op) const {
    return std::ranges::any_of(repeat_.inputs, [&](const Repeat::Input& input) {
      return input.kind == invariant && input.by_trip[1] == op.operands[0];
    });
  }

  Value stack_rows(const Repeat::Input& input) {
    std::vector<const Op*> slices;
    slices.reserve(input.by_trip.size());
    for (const Value value : input.by_trip) slices.push_back(slice_behind(value));
    Shape shape = input.by_trip[0].shape();
    shape.insert(shape.begin(), repeat_.trips);
    return reshape(stack_slices(outer_[slices[0]->operands[0]], slices, input.axis.value_or(0)), shape);
  }

  Value stack_numbers(const Repeat::Input& input) {
    Values parts;
    for (const Value value : input.by_trip) parts.push_back(reshape(outer_[value], {1}));
    return concat(parts, 0);
  }

  /// The slices themselves if they can be taken before the loop, and otherwise the number that varies.
  Value stack_varying(const Repeat::Varying& varying) {
    std::vector<const Op*> ops;
    ops.reserve(repeat_.trips);
    for (int64_t trip = 0; trip < repeat_.trips; ++trip) ops.push_back(&repeat_.at(trip, varying.position));
    builder_.location = ops[1]->location;
    if (varying.axis && slices_an_invariant(*ops[1]))
      return stack_slices(outer_[ops[1]->operands[0]], ops, *varying.axis);
    Tensor numbers({varying.axis ? DType::i64 : ops[1]->type().dtype, {repeat_.trips}});
    std::ranges::transform(ops, numbers.elements.begin(), [&](const Op* op) {
      return varying.axis ? Scalar{.integer = op->attributes.ints("start")[*varying.axis]}
                          : *constant_value(op->result());
    });
    return tensor(builder_, numbers);
  }

  /// What only the last trip hands on is carried, and the rest is stacked.
  void find_results(const ValueMap<int64_t>& last_uses) {
    for (const Op* op : repeat_.ops) {
      for (const Value result : op->all_results()) {
        const auto use = last_uses.find(result);
        if (use == last_uses.end() || use->second <= positions_.at(repeat_.ops.back())) continue;
        used_later_.push_back(result);
        const Value model = in_trip(1, result);
        if (contains(stacked_, model)) continue;
        if (trip_of(result) + 1 < repeat_.trips) {
          stacked_.push_back(model);
        } else if (find_carried(model) == std::ssize(carried_)) {
          carried_.push_back({Value(), constant(builder_, model.type(), 0.0), model});
        }
      }
    }
  }

  Values body(const Values& arguments) {
    Rewriter inner(builder_);
    auto argument = arguments.begin();
    for (const Carried& each : carried_) {
      if (each.argument) inner.replace(each.argument, *argument);
      ++argument;
    }
    for (const Repeat::Input& input : repeat_.inputs) {
      if (input.kind != carried)
        inner.replace(input.by_trip[1], input.kind == invariant ? outer_[input.by_trip[1]] : *argument++);
    }
    std::unordered_map<const Op*, std::pair<Value, std::optional<int64_t>>> varying;
    for (const Repeat::Varying& each : repeat_.varying)
      varying[&repeat_.at(1, each.position)] = {*argument++, each.axis};
    const Rewriter::Rule rule = [&](Rewriter&, const Op& old,
                                    const Values& operands) -> std::optional<Values> {
      builder_.location = location_in_loop(repeat_, offset_of(old) - repeat_.period());
      if (!varying.contains(&old)) return std::nullopt;
      const auto [given, axis] = varying[&old];
      if (!axis) return Values{broadcast(given, old.type().shape, {})};
      return Values{slices_an_invariant(old) ? given : slice_from(operands[0], old, *axis, given)};
    };
    for (const Op* op : own_ops()) inner.rewrite(*op, rule);
    Values yielded;
    for (const Carried& each : carried_) yielded.push_back(inner[each.next]);
    for (const Value value : stacked_) yielded.push_back(inner[value]);
    return yielded;
  }

  /// The model's ops, less those in their regions.
  std::vector<const Op*> own_ops() const {
    std::vector<const Op*> ops;
    for (int64_t position = repeat_.period() - 1; position >= 0; --position) {
      ops.push_back(&repeat_.at(1, position));
      for (const Block& region : ops.back()->regions) position -= std::ssize(all_ops(region));
    }
    std::ranges::reverse(ops);
    return ops;
  }

  Rewriter& outer_;
  Builder& builder_;
  const Repeat& repeat_;
  const std::unordered_map<const Op*, int64_t>& positions_;
  std::vector<Carried> carried_;
  Values rows_;
  Values stacked_;
  Values used_later_;
};

/// The repeats of a block, and of the regions of the ops that are in none.
void collect_repeats(const Block& block, const GradInputs& grad_inputs, std::vector<Repeat>& repeats,
                     std::unordered_set<const Op*>& rolled) {
  for (Repeat& repeat : find_repeats(block, grad_inputs)) {
    rolled.insert(repeat.ops.begin(), repeat.ops.end());
    repeats.push_back(std::move(repeat));
  }
  for (const auto& op : block) {
    if (rolled.contains(op.get()) || op->is(kFused)) continue;
    for (const Block& region : op->regions) collect_repeats(region, grad_inputs, repeats, rolled);
  }
}

/// Whether there was anything to roll.
bool roll_outermost_loops(Function& function) {
  const GradInputs grad_inputs = find_grad_inputs(function);
  std::vector<Repeat> repeats;
  std::unordered_set<const Op*> rolled;
  collect_repeats(function.body, grad_inputs, repeats, rolled);
  if (repeats.empty()) return false;

  std::unordered_map<const Op*, int64_t> positions;
  ValueMap<int64_t> last_uses;
  for (const Op* op : all_ops(function.body)) {
    const int64_t position = std::ssize(positions);
    positions[op] = position;
    for (const Value operand : op->operands) last_uses[operand] = position;
  }
  std::unordered_map<const Op*, const Repeat*> repeat_of;
  for (const Repeat& repeat : repeats) {
    for (int64_t position = 0; position < repeat.period(); ++position)
      repeat_of[&repeat.at(0, position)] = &repeat;
  }
  std::unordered_set<const Repeat*> built;
  ValueMap<Value> replacements;
  rewrite(function, [&](Rewriter& rewriter, const Op& old, const Values& operands) -> std::optional<Values> {
    if (repeat_of.contains(&old) && built.insert(repeat_of[&old]).second)
      Roller(rewriter, *repeat_of[&old], positions, last_uses).build(replacements);
    if (rolled.contains(&old)) {
      Values results = old.all_results();
      for (Value& result : results) result = replacements[result];
      return results;
    }
    if (!old.is(kConcat) ||
        std::ranges::any_of(old.operands, [&](Value part) { return is_grad_input(grad_inputs, part); }))
      return std::nullopt;
    return Values{concat_runs(operands, old.attributes.integer("axis"), kMinRolledTrips / 2)};
  });
  return true;
}

}  // namespace

void roll_loops(Function& function) {
  while (roll_outermost_loops(function)) {
  }
}

}  // namespace gradplan::passes
