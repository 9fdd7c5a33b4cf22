#include "passes/memory/ties.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/indexing.h"
#include "ir/ops.h"
#include "ir/regions.h"

namespace gradplan::passes {
namespace {

using namespace ir;

bool compares_floats(const Op& op) {
  return (op.is(kEq) || op.is(kNe) || op.is(kLt) || op.is(kLe)) && is_float(op.operands[0].dtype()) &&
         op.operands[0] != op.operands[1] && !constant_value(op.operands[0]) &&
         !constant_value(op.operands[1]);
}

bool picks(const Op& op) {
  return op.is(kReduceMax) || op.is(kReduceMin) || op.is(kScatterMax) || op.is(kScatterMin) || op.is(kGather);
}

/// Whether it only hands its operands' elements on.
bool copies(const Op& op) {
  return op.def->kind == OpKind::movement || op.is(kSelect) || op.is(kMaximum) || op.is(kMinimum) ||
         op.is(kConvert) || op.is(kFused) || op.is(kArgument);
}

}  // namespace

Ties::Ties(const Function& function) : places_(function) {
  std::vector<Op*> tests = all_ops(function.body);
  std::erase_if(tests, [](const Op* op) { return !compares_floats(*op); });
  if (tests.empty()) return;
  note_places(function.body, nullptr);
  for (const Op* test : tests) {
    for (size_t side = 0; side < 2; ++side) {
      Tie tie{test, pick_behind(test->operands[side])};
      if (tie.pick == nullptr) continue;
      tie.sums = sums_behind(test->operands[side]);
      const std::vector<const Op*> others = sums_behind(test->operands[1 - side]);
      std::erase_if(tie.sums, [&](const Op* sum) { return std::ranges::find(others, sum) == others.end(); });
      if (!tie.sums.empty()) ties_.push_back(std::move(tie));
    }
  }
}

std::vector<Tie> Ties::seen_from(const Block& block) const {
  const auto outermost = [&](const Op* op) {
    while (op != nullptr && places_[*op].block != &block) op = places_[*op].holder;
    return op;
  };
  std::vector<Tie> seen;
  for (const Tie& tie : ties_) {
    Tie own{outermost(tie.test), outermost(tie.pick)};
    for (const Op* sum : tie.sums) {
      if (const Op* op = outermost(sum); op != nullptr && op != own.test) own.sums.push_back(op);
    }
    if (own.test != nullptr && !own.sums.empty()) seen.push_back(std::move(own));
  }
  return seen;
}

void Ties::note_places(const Block& block, const Op* holder) {
  for (size_t i = 0; i < block.size(); ++i) {
    const Op& op = *block[i];
    places_[op] = {&block, holder, op.is(kArgument) && is_loop(*holder) ? holder->operands[i] : Value()};
    for (const Block& region : op.regions) note_places(region, &op);
  }
}

/// Visits each op that floats flow from, past those for which `goes_on` is true.
template <class Visit>
void Ties::walk_back(Value start, const Visit& goes_on) const {
  IdSet seen;
  for (Values pending{start}; !pending.empty();) {
    const Value value = pending.back();
    pending.pop_back();
    if (!value || !is_float(value.dtype()) || !seen.insert(value) || !goes_on(value.op())) continue;
    const Op& op = value.op();
    if (op.regions.empty()) pending.insert(pending.end(), op.operands.begin(), op.operands.end());
    pending.push_back(!op.regions.empty() ? yielded_by(op.regions[0])[position_of(op.all_results(), value)]
                                          : places_[op].source);
  }
}

const Op* Ties::pick_behind(Value value) const {
  const Op* pick = nullptr;
  walk_back(value, [&](const Op& op) {
    if (pick == nullptr && picks(op)) pick = &op;
    return pick == nullptr && (copies(op) || is_loop(op));
  });
  return pick;
}

std::vector<const Op*> Ties::sums_behind(Value value) const {
  std::vector<const Op*> sums;
  walk_back(value, [&](const Op& op) {
    const bool is_exact =
        picks(op) || copies(op) || op.def->kind == OpKind::elementwise || op.def->kind == OpKind::source;
    if (!is_exact) sums.push_back(&op);
    return is_exact;
  });
  return sums;
}

}  // namespace gradplan::passes
