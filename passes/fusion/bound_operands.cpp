#include "passes/fusion/bound_operands.h"

#include <algorithm>
#include <numeric>

#include "ir/ops.h"
#include "ir/regions.h"

namespace gradplan::passes {
namespace {

using namespace ir;

constexpr int64_t kMaxConcatParts = 64;

std::optional<int64_t> block_length(std::span<const Value> parts, int64_t axis) {
  int64_t length = 0;
  int64_t total = 0;
  for (const Value part : parts) {
    length = std::gcd(length, part.shape()[axis]);
    total += part.shape()[axis];
  }
  return total / kMaxConcatParts <= length ? std::optional(length) : std::nullopt;
}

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

Value concat_in_groups(const Op& old, Values parts, const TargetTraits& traits) {
  const int64_t axis = old.attributes.integer("axis");
  while (true) {
    const bool are_alike =
        block_length(std::span(parts).first(std::min<size_t>(parts.size(), kMaxConcatParts)), axis)
            .has_value();
    const int64_t most =
        are_alike ? kMaxConcatParts : std::clamp<int64_t>(traits.min_placed_parts, 2, kMaxConcatParts);
    if (std::ssize(parts) <= most) return concat(parts, axis);
    Values groups;
    for (int64_t first = 0; first < std::ssize(parts); first += most) {
      const int64_t end = std::min(first + most, std::ssize(parts));
      groups.push_back(concat({parts.begin() + first, parts.begin() + end}, axis));
      if (end - first > 1) groups.back()->layout = old.result()->layout;
    }
    parts = std::move(groups);
  }
}

std::optional<int64_t> placed_block_length(const Op& concat, const TargetTraits& traits) {
  if (std::ssize(concat.operands) < traits.min_placed_parts) return std::nullopt;
  return block_length(concat.operands, concat.attributes.integer("axis"));
}

void bound_stored_operands(const Function& function, IdSet& stored) {
  OperandBounder bounder(function, stored);
  for (const Op* op : all_ops(function.body)) {
    if (op->results.size() == 1 && !is_loop(*op)) bounder.bound(*op);
  }
}

}  // namespace gradplan::passes
