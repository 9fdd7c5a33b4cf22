#include "ir/pauses.h"

#include <algorithm>
#include <ranges>

#include "ir/non_finite.h"
#include "ir/ops/rules.h"
#include "ir/rewriter.h"

namespace gradplan::ir {
namespace {

bool has_status(const Op& pause) { return pause.attributes.integer("checks") > 0; }

}  // namespace

const OpDef kPause{.name = "pause",
                   .kind = OpKind::effect,
                   .operands = kVariadic,
                   .attributes = {{"name", AttributeKind::text}, {"checks", AttributeKind::integer}},
                   .infer = [](const Op& op) {
                     expect_size(op, "checks", 0);
                     const int64_t values = std::ssize(op.operands) - (has_status(op) ? 1 : 0);
                     expect(values == 0 || values == 1, op,
                            "takes at most one value, and then a status if it has checks");
                     if (has_status(op)) expect_same_type(op, status_at(op).type(), {DType::i64, {3}});
                     return Types{};
                   }};

void pause(Builder& builder, const std::string& name, Value value) {
  builder.add(kPause, value ? Values{value} : Values{}, {{"name", name}, {"checks", int64_t{0}}});
}

Value value_at(const Op& pause) {
  return pause.operands.size() > (has_status(pause) ? 1 : 0) ? pause.operands[0] : Value();
}

Value status_at(const Op& pause) { return has_status(pause) ? pause.operands.back() : Value(); }

int64_t arrival_of(const Op& op) {
  return op.is(kInput) || op.is(kRead) ? op.attributes.integer("after") : 0;
}

void set_arrival(Value given, int64_t pause) { given.op().attributes.set("after", pause); }

int64_t count_pauses(const Block& body) {
  return std::ranges::count_if(body, [](const auto& op) { return op->is(kPause); });
}

void verify_pauses(const Block& body) {
  const int64_t pauses = count_pauses(body);
  for (const auto& op : body) {
    const int64_t arrival = arrival_of(*op);
    expect(arrival >= 0 && arrival <= pauses, *op, "arrives after pause {}, but the function has {}", arrival,
           pauses);
  }
  if (pauses == 0) return;
  std::unordered_map<const Op*, const Op*> latest;  // The last to arrive of the late values that an op needs.
  int64_t passed = 0;
  for (const auto& op : body) {
    const Op* late = arrival_of(*op) > 0 ? op.get() : nullptr;
    for_each_use(*op, [&](Value use) {
      const auto found = latest.find(&use.op());
      if (found != latest.end() && (late == nullptr || arrival_of(*found->second) > arrival_of(*late)))
        late = found->second;
    });
    if (late != nullptr) latest[op.get()] = late;
    if (late != nullptr && (op->is(kPause) || op->is(kCheckNonFinite) || holds_check(*op))) {
      expect(arrival_of(*late) <= passed, *op, "needs '{}', which arrives only after pause {}",
             late->attributes.text(late->is(kInput) ? "name" : "state"), arrival_of(*late));
    }
    if (op->is(kPause)) ++passed;
  }
}

Deadlines::Deadlines(const Block& body) {
  int64_t number = count_pauses(body);
  if (number == 0) return;
  for (const auto& op : std::views::reverse(body)) {
    if (op->is(kPause)) pauses_[op.get()] = number--;
    const int64_t own = (*this)[*op];
    if (own == 0) continue;
    for_each_use(*op, [&](Value use) {
      int64_t& deadline = pauses_.try_emplace(&use.op(), own).first->second;
      deadline = std::min(deadline, own);
    });
  }
}

int64_t Deadlines::operator[](const Op& op) const {
  const auto found = pauses_.find(&op);
  return found != pauses_.end() ? found->second : 0;
}

}  // namespace gradplan::ir
