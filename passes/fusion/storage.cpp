#include "passes/fusion/storage.h"

#include <ranges>
#include <utility>

#include "ir/attention.h"
#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/mix.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "passes/cost.h"
#include "passes/fusion/bound_operands.h"
#include "passes/lower/mix_precision.h"
#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// The cost model counts bytes of memory traffic for each element. A vector operation takes about as long as
// moving this many, and writing a byte first reads its cache line.
constexpr double kBytesPerOperation = 0.25;
constexpr double kWriteCost = 2;
// These bound a kernel's code size, and the compiler's recursion.
constexpr double kMaxOperations = 400;
constexpr int kMaxDepth = 200;
// Each reshape that merges axes divides indices, and nested divisions double in size at each level.
constexpr int kMaxNestedMerges = 4;
// A value that is read many times over, as through a broadcast, is stored if it takes more than this.
constexpr double kMaxRepeatedOperations = 1;
// More uses than this no longer change whether a value is worth storing.
constexpr size_t kMaxGroups = 256;
constexpr int64_t kMinMaskBytes = 64 << 10;

/// Whether the op reads elements of its first operand more than once.
bool repeats_operand(const Op& op) {
  if (op.is(kResample))
    return std::ssize(op.attributes.ints("indices")) > op.operands[0].shape()[op.attributes.integer("axis")];
  if (op.is(kArgsort)) return true;
  return (op.is(kBroadcast) || op.is(kWindow) || op.is(kGather)) &&
         op.type().elements() > op.operands[0].type().elements();
}

/// Whether some axis of a reshape's result spans more than one of its operand's.
bool merges_axes(const Op& op) {
  if (!op.is(kReshape)) return false;
  Ints cuts = row_major_strides(op.type().shape);
  cuts.push_back(op.type().elements());
  return !std::ranges::all_of(row_major_strides(op.operands[0].shape()),
                              [&](int64_t stride) { return contains(cuts, stride); });
}

/// Whether the op makes the narrow form in which a product's result, or a parameter, should be kept.
bool rounds_for_storage(const Op& op) {
  if (!op.is(kConvert) || !is_narrow(op.type().dtype)) return false;
  const Op& source = op.operands[0].op();
  return source.is(kRead) || is_product(source) || (source.is(kAdd) && is_product(source.operands[0].op()));
}

bool is_widening(const Op& op) {
  if (!op.is(kConvert)) return false;
  return unwidened(op.result()) != op.result() ||
         (op.operands[0].dtype() == DType::u8 && op.type().dtype == DType::i32);
}

/// The longest chains of unstored ops that end at a value.
struct Depth {
  int ops = 0;
  int merges = 0;
};

struct Uses {
  /// The last op of each group of elementwise ops that uses the value. Within a group it is computed once.
  std::vector<const Op*> groups;
  int64_t pauses_after = 0;  ///< How many follow its first use.
  bool repeated = false;
  bool needs_memory = false;
  bool feeds_contraction = false;  ///< Directly or through views.
  bool is_merged = false;          ///< By one of those views.
  bool is_copied = false;          ///< By a `mix`, directly or through views.

  void add_group(const Op* group) {
    if (groups.size() < kMaxGroups && !contains(groups, group)) groups.push_back(group);
  }
};

bool is_mask(Value value) {
  return value.dtype() == DType::boolean && value.op().def->kind == OpKind::elementwise;
}

/// The cost of computing one element of a value from what is stored.
struct ElementCost {
  double operations = 0;
  double bytes_read = 0;
};

class StorageChooser {
 public:
  StorageChooser(const Function& function, const TargetTraits& traits)
      : function_(function), traits_(traits), uses_(function), depths_(function), last_visits_(function) {}

  IdSet choose() && {
    const std::vector<Op*> ops = all_ops(function_.body);
    for (const Op* op : std::views::reverse(ops)) record_uses(*op);
    for (const Op* op : ops) {
      stop_if_cancelled();
      if (is_loop(*op) || op->is(kArgument) || is_collective(*op)) {
        for (const Value result : op->all_results()) stored_.insert(result);
      }
      if (op->is(kPause)) --pauses_after_;
      if (op->results.empty() || stored_.contains(op->result())) continue;
      Depth depth;
      for (const Value operand : op->operands) {
        depth.ops = std::max(depth.ops, depths_[operand].ops + 1);
        depth.merges = std::max(depth.merges, depths_[operand].merges + (merges_axes(*op) ? 1 : 0));
      }
      if (depth.ops > kMaxDepth || depth.merges > kMaxNestedMerges || should_store(*op)) {
        stored_.insert(op->result());
      } else {
        depths_[op->result()] = depth;
      }
    }
    store_masks(ops);
    bound_stored_operands(function_, stored_);
    return std::move(stored_);
  }

 private:
  /// By a product. A window's addresses stay affine unless its axes are merged with others.
  bool is_read_in_place(const Op& op) {
    return is_view(op) || (op.is(kWindow) && !uses_[op.result()].is_merged);
  }

  void record_uses(const Op& op) {
    if (op.is(kPause)) ++pauses_after_;
    for (const Value operand : op.operands) uses_[operand].pauses_after = pauses_after_;
    // Every trip of a loop reads what it captures.
    for (const Value captured : captured_by(op)) uses_[captured].repeated = true;
    const Uses none;
    const Uses& own = op.results.empty() ? none : uses_[op.result()];
    const bool moves = op.def->kind == OpKind::movement && !own.needs_memory;
    const bool joins_group = op.def->kind == OpKind::elementwise && own.groups.size() == 1 &&
                             !own.needs_memory && own.groups[0]->def->kind == OpKind::elementwise &&
                             !own.repeated;
    // A movement reads its operand at other points than its group does, so it starts a group of its own.
    const bool passes_groups_on = joins_group || (moves && own.groups.size() > 1);
    if (is_widening(op) && !own.needs_memory && !own.feeds_contraction) {
      // What would make this value worth storing is better served by storing its narrow operand.
      Uses& uses = uses_[op.operands[0]];
      for (const Op* group : own.groups) uses.add_group(group);
      uses.repeated |= own.repeated;
      return;
    }
    const Values factors = is_product(op) ? factors_of(op) : Values();
    for (size_t i = 0; i < op.operands.size(); ++i) {
      // A product reads narrow floats where they lie.
      const bool is_factor = contains(factors, op.operands[i]);
      Uses& uses = uses_[is_factor ? unwidened(op.operands[i]) : op.operands[i]];
      if (passes_groups_on) {
        for (const Op* group : own.groups) uses.add_group(group);
      } else {
        uses.add_group(&op);
      }
      uses.repeated |= (i == 0 && repeats_operand(op)) || (moves && own.repeated) || op.is(kAttentionPart);
      uses.feeds_contraction |= is_factor || (moves && is_read_in_place(op) && own.feeds_contraction);
      uses.is_merged |= own.feeds_contraction && is_view(op) && (own.is_merged || merges_axes(op));
      uses.is_copied |= op.is(kMix) || (moves && is_view(op) && own.is_copied);
      // A convolution takes every position outside its image's buffer as padding, so the image must be
      // stored.
      const bool is_image = op.is(kConvWeightGrad) || (i == 0 && (op.is(kConv) || op.is(kConvInputGrad)));
      uses.needs_memory |= is_image || op.def->is_pinned() || is_loop(op) || is_collective(op);
    }
  }

  bool should_store(const Op& op) {
    const Value value = op.result();
    const Uses& uses = uses_[value];
    if (op.is(kInput) || op.is(kRead) || uses.needs_memory || is_product(op)) return true;
    if (rounds_for_storage(op) && !uses.is_copied) return true;
    if (op.is(kTensor) || op.is(kMix) || is_walk(op)) return true;
    if (op.is(kConcat) && std::ssize(op.operands) >= traits_.min_placed_parts) return true;
    if (uses.feeds_contraction) return !is_read_in_place(op);
    if (op.def->kind == OpKind::reduction && reduction_terms(op) > kMaxUnrolledTerms) return true;
    if (op.def->kind == OpKind::source || operations_of(op) == 0 || is_widening(op)) return false;

    const ElementCost cost = cost_of(value);
    if (cost.operations > (uses.repeated ? kMaxRepeatedOperations : kMaxOperations)) return true;
    // A type that nothing reads in bulk is not worth a buffer of its own just for its size.
    const int64_t least = is_narrow(value.dtype()) && traits_.has_narrow_products ? 2 : 4;
    const double size = static_cast<double>(std::max(byte_size(value.dtype()), least));
    // A sum that waits through a pause, as of the gradients of micro-batches, must not keep each term alive.
    if (op.is(kAdd) && uses.pauses_after < pauses_after_ && cost.bytes_read >= 2 * size) return true;
    const auto extra_uses = static_cast<double>(uses.groups.size()) - 1;
    return extra_uses * (cost.operations * kBytesPerOperation + cost.bytes_read) >
           size * (kWriteCost + extra_uses);
  }

  /// Stores each boolean that would otherwise keep a wider value alive, as a ReLU's does for its gradient.
  /// Time is counted in contractions, which are what lies between a forward use and a backward one.
  void store_masks(const std::vector<Op*>& ops) {
    const auto is_large_mask = [](const Op* op) {
      return !op->results.empty() && is_mask(op->result()) && op->type().bytes() >= kMinMaskBytes;
    };
    if (std::ranges::none_of(ops, is_large_mask)) return;
    IdTable<int64_t> last_wide_use(function_);
    ValueMap<int64_t> last_mask_use;
    int64_t time = 0;
    for (const Op* op : ops) {
      time += is_product(*op) ? 1 : 0;
      if (!op->results.empty() && !stored_.contains(op->result())) continue;
      for (const Value leaf : leaves_of(*op, true))
        (stored_.contains(leaf) ? last_wide_use[leaf] : last_mask_use[leaf]) = time;
    }
    Values masks;
    for (const auto& [mask, last_use] : last_mask_use) {
      int64_t freed = 0;
      for (const Value source : leaves_of(mask.op(), false)) {
        if (source.op().def->kind != OpKind::source && last_wide_use[source] + 2 < last_use)
          freed += source.type().bytes();
      }
      if (freed > 2 * mask.type().bytes() && mask.type().bytes() >= kMinMaskBytes) masks.push_back(mask);
    }
    for (const Value mask : masks) stored_.insert(mask);
  }

  /// The stored values that an op is computed from.
  Values leaves_of(const Op& op, bool stops_at_masks) {
    const int64_t visit = ++visits_;
    Values leaves;
    for (Values pending = op.operands; !pending.empty();) {
      const Value value = pending.back();
      pending.pop_back();
      if (std::exchange(last_visits_[value], visit) == visit) continue;
      if (stored_.contains(value) || (stops_at_masks && is_mask(value))) {
        leaves.push_back(value);
      } else {
        pending.insert(pending.end(), value.op().operands.begin(), value.op().operands.end());
      }
    }
    return leaves;
  }

  ElementCost cost_of(Value root) {
    ElementCost cost;
    add_cost_at_new_point(root, 1, static_cast<double>(root.type().elements()), cost);
    return cost;
  }

  /// A value is computed once at each point, and only an elementwise op reads its operands at its own point.
  /// So each point is a visit of its own, which leaves the marks of the outer one as they were.
  void add_cost_at_new_point(Value value, double times, double elements, ElementCost& cost) {
    const size_t outer = overwritten_.size();
    add_cost(value, times, elements, ++visits_, cost);
    for (; overwritten_.size() > outer; overwritten_.pop_back())
      last_visits_[overwritten_.back().first] = overwritten_.back().second;
  }

  /// `value` is needed `times` for each of the root's `elements`.
  void add_cost(Value value, double times, double elements, int64_t visit, ElementCost& cost) {
    if (last_visits_[value] == visit) return;
    overwritten_.emplace_back(value, std::exchange(last_visits_[value], visit));
    if (stored_.contains(value)) {
      const double share = std::min(times, static_cast<double>(value.type().elements()) / elements);
      cost.bytes_read += share * static_cast<double>(byte_size(value.dtype()));
      return;
    }
    const Op& op = value.op();
    if (op.def->kind == OpKind::reduction) times *= static_cast<double>(reduction_terms(op));
    if (!is_widening(op) || !traits_.is_bound_by_memory) cost.operations += times * operations_of(op);
    for (const Value operand : op.operands) {
      if (op.def->kind == OpKind::elementwise) {
        add_cost(operand, times, elements, visit, cost);
      } else {
        add_cost_at_new_point(operand, times, elements, cost);
      }
    }
  }

  const Function& function_;
  const TargetTraits& traits_;
  IdTable<Uses> uses_;
  IdTable<Depth> depths_;
  IdSet stored_;
  int64_t pauses_after_ = 0;  ///< How many follow the op at hand.
  // Each search through operands has a number, and marks the values that it has seen with that.
  int64_t visits_ = 0;
  IdTable<int64_t> last_visits_;
  std::vector<std::pair<Value, int64_t>> overwritten_;
};

}  // namespace

IdSet choose_stored_values(const Function& function, const TargetTraits& traits) {
  return StorageChooser(function, traits).choose();
}

bool is_view(const Op& op) {
  return op.is(kReshape) || op.is(kTranspose) || op.is(kSlice) || op.is(kBroadcast);
}

bool is_walk(const Op& op) { return op.is(kArgsort) || is_scatter(op); }

int64_t reduction_terms(const Op& op) {
  if (op.is(kWindowSum)) {
    const int64_t size = op.attributes.integer("size");
    return op.attributes.integer("dilation") == 1 ? ceil_div(size, op.attributes.integer("stride")) : size;
  }
  if (op.is(kResample)) {
    const Ints& starts = op.attributes.ints("starts");
    int64_t longest = 1;
    for (size_t row = 0; row + 1 < starts.size(); ++row)
      longest = std::max(longest, starts[row + 1] - starts[row]);
    return longest;
  }
  return element_count(pick(op.operands[0].shape(), op.attributes.ints("axes")));
}

}  // namespace gradplan::passes
