#include "passes/checks/check_finite.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/grad.h"
#include "ir/non_finite.h"
#include "ir/regions.h"
#include "ir/rewriter.h"

namespace gradplan::passes {
namespace {

using namespace ir;

struct Watched {
  Value value;
  std::string subject;
  Location location;
};

/// The `read` that a value stands for, or null.
const Op* read_behind(Value value) {
  while (value.is(kVariable)) value = value.op().operands[0];
  return value.is(kRead) ? &value.op() : nullptr;
}

std::vector<Watched> losses_and_gradients(const Block& body) {
  ValueMap<const Op*> first_users;
  for (const Op* op : all_ops(body)) {
    for (const Value operand : op->operands) first_users.emplace(operand, op);
  }
  std::vector<Watched> watched;
  for (const auto& op : body) {
    if (!op->is(kGrad)) continue;
    user_check(std::ranges::none_of(body, [](const auto& each) { return each->is(kReport); }), op->location,
               "grad: cannot be checked in IR that the commit pass has seen");
    const auto [outputs, cotangents, cuts, inputs] = grad_operands(*op);
    if (std::ranges::none_of(inputs, read_behind)) continue;
    for (const Value output : outputs) {
      // A cut is an activation, which may be infinite where it is masked.
      if (!contains(cuts, output)) watched.push_back({output, "the loss", output.op().location});
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Op* read = read_behind(inputs[i]);
      if (read == nullptr || !first_users.contains(op->result(i))) continue;
      watched.push_back({op->result(i), fmt::format("the gradient of '{}'", read->attributes.text("state")),
                         first_users.at(inputs[i])->location});
    }
  }
  return watched;
}

}  // namespace

void check_finite(Function& function) {
  remove_dead_ops(function);
  const std::vector<Watched> watched = losses_and_gradients(function.body);
  Builder builder(function);
  for (const auto& [value, subject, location] : watched) {
    builder.location = location;
    check_non_finite(first_non_finite(value), value.shape(), subject);
  }
}

}  // namespace gradplan::passes
