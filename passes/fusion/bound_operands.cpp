#include "passes/fusion/bound_operands.h"

#include <algorithm>

#include "ir/ops.h"
#include "ir/regions.h"

namespace gradplan::passes {
namespace {

using namespace ir;

constexpr int64_t kMaxConcatParts = 64;

class OperandBounder {
 public:
  OperandBounder(const Function& function, IdSet& stored) : stored_(stored), leaves_(function) {}

  void bound(const Op& op) {
    Leaves leaves = leaves_of(op);
    while (leaves.size() > kMaxStoredOperands && store_widest_operand(op)) leaves = leaves_of(op);
    if (!stored_.contains(op.result())) leaves_[op.result()] = std::move(leaves);
  }

 private:
  using Leaves = std::vector<uint32_t>;  ///< Ids of values, each once.

  Leaves leaves_of(const Op& op) const {
    Leaves leaves;
    for (const Value operand : op.operands) {
      if (stored_.contains(operand)) {
        leaves.push_back(operand->id);
      } else {
        leaves.insert(leaves.end(), leaves_[operand].begin(), leaves_[operand].end());
      }
    }
    std::ranges::sort(leaves);
    leaves.erase(std::ranges::unique(leaves).begin(), leaves.end());
    return leaves;
  }

  /// False if none is computed from several.
  bool store_widest_operand(const Op& op) {
    const auto width = [&](Value value) { return stored_.contains(value) ? 1 : leaves_[value].size(); };
    Value widest = std::ranges::max(op.operands, {}, width);
    if (width(widest) <= 1) return false;
    // What a view shows may be much smaller than the view.
    Values views;
    for (; is_view(widest.op()) && !stored_.contains(widest); widest = widest.op().operands[0])
      views.push_back(widest);
    stored_.insert(widest);
    for (const Value view : views) leaves_[view] = {widest->id};
    return true;
  }

  IdSet& stored_;
  IdTable<Leaves> leaves_;  ///< The stored values from which an unstored one is computed.
};

}  // namespace

Value concat_in_groups(const Op& old, Values parts) {
  const int64_t axis = old.attributes.integer("axis");
  while (std::ssize(parts) > kMaxConcatParts) {
    Values groups;
    for (int64_t first = 0; first < std::ssize(parts); first += kMaxConcatParts) {
      const int64_t end = std::min(first + kMaxConcatParts, std::ssize(parts));
      groups.push_back(concat({parts.begin() + first, parts.begin() + end}, axis));
      if (end - first > 1) groups.back()->layout = old.result()->layout;
    }
    parts = std::move(groups);
  }
  return concat(parts, axis);
}

void bound_stored_operands(const Function& function, IdSet& stored) {
  OperandBounder bounder(function, stored);
  for (const Op* op : all_ops(function.body)) {
    if (op->results.size() == 1 && !is_loop(*op)) bounder.bound(*op);
  }
}

}  // namespace gradplan::passes
