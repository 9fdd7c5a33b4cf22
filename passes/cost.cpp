#include "passes/cost.h"

#include <algorithm>

#include "ir/collectives.h"
#include "ir/host_memory.h"
#include "ir/op_def.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// A vector operation takes as long as a multiply-add, which is two flops.
constexpr double kTimePerOperation = 2;

double elements_of(Value value) { return static_cast<double>(value.type().elements()); }

Cost cost_of(const Op& op) { return op.def->cost ? op.def->cost(op) : Cost(); }

}  // namespace

double operations_of(const Op& op) { return cost_of(op).operations; }

double arithmetic_time(const Op& op) {
  if (op.results.empty()) return 0;
  const Cost cost = cost_of(op);
  double elements = elements_of(op.result());
  if (op.def->kind == OpKind::reduction) elements = std::max(elements, elements_of(op.operands.back()));
  return 2 * cost.multiply_adds + elements * cost.operations * kTimePerOperation;
}

double transfer_time(const Op& op, const TargetTraits& traits) {
  if (is_host_copy(op)) return copy_time(bytes_of(op.result()), traits);
  if (!is_collective(op)) return 0;
  double bytes = 0;
  for (size_t i = 0; i < op.operands.size(); ++i)
    bytes += std::max(bytes_of(op.operands[i]), bytes_of(op.result(i)));
  const double others = 1 - 1 / static_cast<double>(op.attributes.integer("replicas"));
  return exchange_time(bytes * others * (op.is(kAllReduce) ? 2 : 1), traits);
}

double fused_time(const Op& fused, const Values& captured, const TargetTraits& traits) {
  double arithmetic = 0;
  double largest = bytes_of(fused.result());
  for (const auto& op : fused.regions[0]) {
    arithmetic += arithmetic_time(*op);
    if (!op->results.empty()) largest = std::max(largest, bytes_of(op->result()));
  }
  double moving = move_time(bytes_of(fused.result()), traits);
  for (const Value operand : captured) moving += move_time(std::min(bytes_of(operand), largest), traits);
  return traits.launch_time + arithmetic + moving;
}

}  // namespace gradplan::passes
