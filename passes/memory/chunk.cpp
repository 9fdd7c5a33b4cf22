#include "passes/memory/chunk.h"

#include <algorithm>
#include <ranges>

#include "ir/axes.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/cost.h"
#include "passes/dependencies.h"
#include "passes/lower/defer_late.h"
#include "passes/memory/chunk_plan.h"
#include "passes/simplify/prune_scans.h"
#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

using namespace ir;

constexpr int kMaxRounds = 200;
constexpr int kMaxChunkedDepth = 2;
// How many of a block's largest values are tried as seeds in one round.
constexpr size_t kMaxSeeds = 16;

/// Rebuilds a block by a plan. An op that is cut also stays as it was, and dies unless something needs it
/// whole.
class Chunker {
 public:
  Chunker(Rewriter& rewriter, const ChunkPlan& plan)
      : rewriter_(rewriter), builder_(rewriter.builder()), plan_(plan) {
    for (size_t i = 0; i < plan.phases.size(); ++i) {
      for (const Value result : plan.phases[i].results) phase_of_[result] = i;
    }
  }

  /// Keeps to program order as far as it can. A phase goes where its last op was.
  void build(const Block& block) {
    Dependencies dependencies;
    std::unordered_map<const Op*, int64_t> positions;
    for (const auto& op : block) positions.emplace(op.get(), dependencies.add_node());
    const auto place_of = [&](const Op& op) {
      const Phase* phase = phase_at(op);
      return positions.at(phase != nullptr ? phase->ops.back() : &op);
    };
    const auto is_emitted = [&](const Op& op) { return !op.is(kYield) && place_of(op) == positions.at(&op); };
    const auto wait_for = [&](const Op& earlier, const Op& later) {
      if (positions.contains(&earlier)) dependencies.add_edge(place_of(earlier), place_of(later));
    };
    const Op* last_effect = nullptr;
    for (const auto& op : block) {
      if (!is_emitted(*op)) continue;
      for (const Value use : needs(*op)) wait_for(use.op(), *op);
      if (must_keep(*op) && last_effect != nullptr) wait_for(*last_effect, *op);
      if (must_keep(*op)) last_effect = op.get();
    }
    for (const int64_t place : dependencies.order()) {
      const Op& op = *block[place];
      if (!is_emitted(op)) continue;
      if (&block == &rewriter_.old_body() && !plan_.cuts.contains(&op)) {
        rewriter_.move(place);
      } else {
        emit(op);
      }
    }
  }

 private:
  using Phase = ChunkPlan::Phase;

  const Phase* phase_at(const Op& op) const {
    const auto found = op.results.empty() ? phase_of_.end() : phase_of_.find(op.result());
    return found != phase_of_.end() ? &plan_.phases[found->second] : nullptr;
  }

  /// Calls `visit` with each value that a phase takes from outside, and the axis that it cuts that along.
  void for_each_input(const Phase& phase, const std::function<void(Value, int64_t)>& visit) const {
    const std::unordered_set<const Op*> own(phase.ops.begin(), phase.ops.end());
    for (const Op* op : phase.ops) {
      for (size_t i = 0; i < op->operands.size(); ++i) {
        if (!plan_.flows(*op, i) || !own.contains(&op->operands[i].op()))
          visit(op->operands[i], plan_.cuts.at(op).operand_axes[i]);
      }
    }
  }

  Values needs(const Op& op) const {
    const Phase* phase = phase_at(op);
    if (phase == nullptr) return uses_of(op);
    Values inputs;
    for_each_input(*phase, [&](Value input, int64_t) { inputs.push_back(input); });
    return inputs;
  }

  void emit(const Op& op) {
    const Phase* phase = phase_at(op);
    if (phase == nullptr) {
      rewriter_.rewrite(op);
      return;
    }
    builder_.location = (*std::ranges::max_element(phase->ops, {}, [](const Op* each) {
                          return arithmetic_time(*each);
                        }))->location;
    const Values results =
        phase->trips > 1 ? build_loop(*phase)
                         : build_ops(*phase, [&](Value input, int64_t) { return rewriter_[input]; }, {});
    for (size_t i = 0; i < results.size(); ++i) {
      results[i]->name = phase->results[i]->name;
      rewriter_.replace(phase->results[i], results[i]);
    }
  }

  bool ends_short(const Phase& phase) const { return plan_.parts % phase.trips != 0; }

  /// Keeps what the last chunks of `operands` hold past the end out of the op's sum.
  void blank_past_end(const Op& op, Values& operands, Value trip) const {
    for (size_t i = 0; i < operands.size(); ++i) {
      const int64_t axis = plan_.cuts.at(&op).operand_axes[i];
      if (axis == kWhole) continue;
      const Shape& shape = operands[i].shape();
      const Value positions = positions_from(trip * static_cast<double>(shape[axis]), shape, axis);
      operands[i] = select(lt(positions, static_cast<double>(op.operands[i].shape()[axis])), operands[i],
                           identity_of(combiner_of(*op.def), operands[i].dtype()));
    }
  }

  /// One chunk of each of the phase's results.
  Values build_ops(const Phase& phase, const std::function<Value(Value, int64_t)>& input,
                   const std::function<Value()>& trip) {
    ValueMap<Value> chunks;
    for (const Op* op : phase.ops) {
      const Dimension& cut = plan_.cuts.at(op);
      Values operands;
      for (size_t i = 0; i < op->operands.size(); ++i) {
        const bool is_own = plan_.flows(*op, i) && chunks.contains(op->operands[i]);
        operands.push_back(is_own ? chunks[op->operands[i]] : input(op->operands[i], cut.operand_axes[i]));
      }
      builder_.location = op->location;
      if (ends_short(phase) && cut.result_axis == kWhole) blank_past_end(*op, operands, trip());
      const Value chunk = phase.trips > 1
                              ? build_chunk(builder_, *op, cut, operands, phase.trips, trip, plan_.parts)
                              : builder_.add_like(*op, operands)[0];
      chunk->name = op->result()->name;
      chunk->is_recomputed =
          op->result()->is_recomputed || (!built_.insert(op).second && arithmetic_time(*op) > 0);
      chunks[op->result()] = chunk;
    }
    Values results;
    for (const Value result : phase.results) results.push_back(chunks[result]);
    return results;
  }

  Values build_loop(const Phase& phase) {
    std::vector<std::pair<Value, int64_t>> cut_inputs;
    for_each_input(phase, [&](Value input, int64_t axis) {
      if (axis != kWhole && !contains(cut_inputs, std::pair(input, axis)))
        cut_inputs.emplace_back(input, axis);
    });
    Values wholes{iota(builder_, {DType::i32, {phase.trips}}, 0)};
    Ints axes{0};
    for (const auto& [input, axis] : cut_inputs) {
      if (ends_short(phase)) break;
      wholes.push_back(rewriter_[input]);
      axes.push_back(axis);
    }
    Ints order = axis_range(0, std::ssize(phase.results));
    const auto axis_of = [&](int64_t i) { return plan_.cuts.at(&phase.results[i].op()).result_axis; };
    const auto combiner = [&](int64_t i) -> const OpDef& { return combiner_of(*phase.results[i].op().def); };
    std::ranges::stable_partition(order, [&](int64_t i) { return axis_of(i) == kWhole; });
    Values sums;
    for (const int64_t i : order) {
      const TensorType& type = phase.results[i].type();
      if (axis_of(i) == kWhole)
        sums.push_back(constant(builder_, type, identity_of(combiner(i), type.dtype)));
      if (axis_of(i) != kWhole) axes.push_back(axis_of(i));
    }
    const auto body = [&](const Values& arguments) {
      Values parts(arguments.begin() + std::ssize(sums), arguments.end());
      for (const auto& [whole, axis] : std::span(cut_inputs).subspan(parts.size() - 1)) {
        const int64_t size = chunk_size(whole.shape()[axis], plan_.parts, phase.trips);
        parts.push_back(
            take_rows(rewriter_[whole], axis, reshape(parts[0], {}) * static_cast<double>(size), size));
      }
      const auto input = [&](Value whole, int64_t axis) {
        return axis == kWhole ? rewriter_[whole] : parts[1 + position_of(cut_inputs, std::pair(whole, axis))];
      };
      Values yielded = pick(build_ops(phase, input, [&] { return reshape(parts[0], {}); }), order);
      for (size_t i = 0; i < sums.size(); ++i) {
        builder_.location = yielded[i].op().location;
        yielded[i] = binary(combiner(order[i]), arguments[i], yielded[i]);
      }
      return yielded;
    };
    Values results =
        pick(chunked(builder_, phase.trips, sums, wholes, axes, body), inverse_permutation(order));
    for (int64_t i = 0; i < std::ssize(results); ++i) {
      if (axis_of(i) != kWhole)
        results[i] = slice_axis(results[i], axis_of(i), 0, phase.results[i].shape()[axis_of(i)]);
    }
    return results;
  }

  Rewriter& rewriter_;
  Builder& builder_;
  const ChunkPlan& plan_;
  ValueMap<size_t> phase_of_;
  std::unordered_set<const Op*> built_;
};

/// The most bytes that are stored at once, if the block runs in program order.
double peak_of(const Block& block, const IdSet& stored) {
  IdSet alive;
  double bytes = 0;
  double peak = 0;
  for (const auto& op : std::views::reverse(block)) {
    double own = 0;
    for (const Value use : uses_of(*op)) {
      if (alive.insert(use) && stored.contains(use) && !use.is(kRead)) bytes += bytes_of(use);
    }
    for (const Block& region : op->regions) own = std::max(own, peak_of(region, stored));
    peak = std::max(peak, bytes + own);
    for (const Value result : op->all_results()) {
      if (alive.contains(result) && stored.contains(result) && !result.is(kRead)) bytes -= bytes_of(result);
    }
  }
  // What is left is from outside the block.
  return peak - bytes;
}

struct Choice {
  const Block* block = nullptr;
  ChunkPlan plan;
};

void choose(const Block& block, ChunkContext& context, int depth, Choice& best) {
  std::vector<std::pair<int64_t, const Op*>> seeds;  // With their bytes.
  for (const auto& op : block) {
    const int inner_depth = depth + (op->is(kChunked) ? 1 : 0);
    if (is_loop(*op) && inner_depth < kMaxChunkedDepth) choose(op->regions[0], context, inner_depth, best);
    if (op->regions.empty() && !op->operands.empty() && !op->results.empty() &&
        context.stored.contains(op->result()))
      seeds.emplace_back(op->type().bytes(), op.get());
  }
  std::ranges::stable_sort(seeds, std::greater<>(), [](const auto& seed) { return seed.first; });
  ChunkPlanner planner(block, context);
  size_t tried = 0;
  for (const auto& [bytes, seed] : seeds) {
    bool is_new = false;
    for (const Dimension& dimension : dimensions_of(*seed)) {
      if (dimension.result_axis == kWhole || planner.has_cut(*seed, dimension.result_axis)) continue;
      is_new = true;
      ChunkPlan plan = planner.plan(*seed, dimension);
      if (plan.worth > best.plan.worth) best = {&block, std::move(plan)};
    }
    if (is_new && ++tried == kMaxSeeds) break;
  }
}

void apply(Function& function, const Choice& choice) {
  const bool is_outermost = choice.block == &function.body;
  Rewriter rewriter(function);
  const Rewriter::Rule in_loop = [&](Rewriter&, const Op& old,
                                     const Values& operands) -> std::optional<Values> {
    if (old.regions.empty() || old.regions.data() != choice.block) return std::nullopt;
    const auto body = [&] {
      Chunker(rewriter, choice.plan).build(*choice.block);
      return rewriter.operands_of(*choice.block->back());
    };
    return rewriter.builder().add_with_regions(*old.def, {body}, operands, old.attributes);
  };
  if (is_outermost) {
    Chunker(rewriter, choice.plan).build(rewriter.old_body());
  } else {
    for (size_t position = 0; position < rewriter.old_body().size(); ++position)
      rewriter.move(position, in_loop);
  }
  remove_dead_ops(function);
}

}  // namespace

void chunk(Function& function, const Settings& settings) {
  for (int round = 0; round < kMaxRounds && settings.memory.chunk_overhead > 0; ++round) {
    stop_if_cancelled();
    defer_late(function);
    const IdSet stored = choose_stored_values(function, settings.traits);
    double peak = peak_of(function.body, stored);
    if (peak < static_cast<double>(settings.memory.min_bytes)) return;
    for (const auto& op : function.body) peak += op->is(kRead) ? bytes_of(op->result()) : 0;
    Choice choice;
    ChunkContext context{stored, settings, peak, IdTable<int32_t>(function), Ties(function)};
    choose(function.body, context, 0, choice);
    if (choice.block == nullptr) return;
    apply(function, choice);
    prune_scans(function);
  }
}

}  // namespace gradplan::passes
