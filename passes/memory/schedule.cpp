#include "passes/memory/schedule.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <unordered_map>

#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/host_memory.h"
#include "ir/indexing.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/cost.h"
#include "passes/fusion/storage.h"
#include "passes/memory/fetches.h"
#include "passes/memory/hurry_pauses.h"
#include "passes/memory/prefetch.h"
#include "passes/memory/rematerialize.h"
#include "passes/memory/ties.h"
#include "passes/simplify/prune_scans.h"
#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// An exchange, in moves of its bytes to memory.
constexpr double kExchangeMoves = 20;
// A fetched value is kept to its last use if it is at most one part in this many of all that is fetched.
constexpr int64_t kLastingShare = 512;

bool is_given(const Op& op) { return op.is(kInput) || op.is(kRead) || op.is(kTensor) || op.is(kArgument); }

/// The copy of its weight that a convolution may pack, which matters once the images are no larger.
int64_t packed_weight_bytes(const Op& fused) {
  const Op& root = yielded_by(fused.regions[0])[0].op();
  return root.is(kConv) || root.is(kConvInputGrad) ? root.operands[1].type().bytes() : 0;
}

/// Of the `values` that a fused op captures, those that it reads only at the position that it writes.
Values read_in_place(const Op& fused, Values values) {
  std::erase_if(values, [&](Value value) {
    return value.type() != fused.type() || value->layout != fused.result()->layout;
  });
  if (values.empty()) return values;
  ValueSet elsewhere;
  for (const auto& op : std::views::reverse(fused.regions[0])) {
    if (op->is(kYield) || (op->def->kind == OpKind::elementwise && !elsewhere.contains(op->result())))
      continue;
    elsewhere.insert(op->operands.begin(), op->operands.end());
  }
  std::erase_if(values, [&](Value value) { return elsewhere.contains(value); });
  return values;
}

}  // namespace

/// A block as a task graph. The first task stands for all that the block is given.
class Schedules::OfBlock {
 public:
  /// The first `carried` values that the block yields, and the arguments for them, are the loop's own memory.
  OfBlock(const Block& block, int64_t carried, const Ties& ties, const Settings& settings)
      : settings_(settings), deadlines_(block) {
    tensors_.reserve(block.size());
    for (int64_t i = 0; i < carried; ++i) replaces_[yielded_by(block)[i]] = block[i]->result();
    find_slots(block);
    graph_.tasks.push_back({.is_repeatable = false});
    ops_.push_back(nullptr);
    positions_.push_back(0);
    for (size_t position = 0; position < block.size(); ++position) {
      const Op& op = *block[position];
      if (!is_given(op)) continue;
      add_tensor(op.result(), op.is(kArgument) && std::ssize(values_) >= carried);
      given_positions_.push_back(position);
    }
    for (size_t position = 0; position < block.size(); ++position) {
      stop_if_cancelled();
      if (is_given(*block[position])) continue;
      add_task(*block[position], ties);
      positions_.push_back(position);
    }
    for (const Tie& tie : ties.seen_from(block)) keep_exact(tie);
    mark_fetches(Fetches(block));
    std::vector<Ids> readers(values_.size());
    for (int32_t task = 1; task < std::ssize(ops_); ++task) {
      keep_update_after_reads(task, readers);
      for (const int32_t input : graph_.tasks[task].inputs) readers[input].push_back(task);
    }
    for (int32_t task = 1; task < std::ssize(ops_); ++task) {
      if (exchanges_in_turn(task)) leave_time_for_exchange(task, readers);
    }
    order_around_pauses(readers);
    if (block.empty() || !block.back()->is(kYield)) add_unparkers();
    graph_.exposed_share = settings.traits.exposed_share;
    search.emplace(std::move(graph_), settings.memory.recompute_share, settings.memory.min_bytes);
  }

  /// Builds the block's ops, and gives what it yields. With `moves`, the block is the rewriter's old body,
  /// and the ops that run once are moved out of it.
  Values build(Rewriter& rewriter, size_t rung, bool moves = false) const {
    const Choices choices = search->choices_for(rung);
    const Timeline timeline = search->play(choices);
    Values copies(timeline.copies.size());
    ValueMap<Value> parked;
    Ids run_counts(ops_.size());
    // A run that copies a parked value back counts as one of its maker's.
    for (const Timeline::Run& run : timeline.runs) {
      const int32_t task = run.task < std::ssize(ops_)
                               ? run.task
                               : timeline.maker_of(timeline.copies[run.first_output].tensor);
      run_counts[task] += run.is_needed ? 1 : 0;
    }
    std::vector<bool> has_run(ops_.size());
    for (size_t tensor = 0; tensor < given_positions_.size(); ++tensor) {
      if (moves) {
        rewriter.move(given_positions_[tensor]);
      } else {
        rewriter.rewrite(values_[tensor].op());
      }
    }
    const bool is_smallest = settings_.memory.min_bytes == 0 && rung + 1 == search->rungs().size();
    for (const int32_t index : order_with_prefetches(search->graph(), timeline, is_smallest)) {
      const Timeline::Run& run = timeline.runs[index];
      if (run.task == 0) continue;
      if (run.task >= std::ssize(ops_)) {
        const Value on_host = parked.at(values_[timeline.copies[run.first_output].tensor]);
        rewriter.builder().location = on_host.op().location;
        copies[run.first_output] = from_host(on_host);
        continue;
      }
      const Op& op = *ops_[run.task];
      for (const int32_t copy : timeline.inputs_of(run)) {
        const int32_t tensor = timeline.copies[copy].tensor;
        if (run_counts[timeline.maker_of(tensor)] > 1) rewriter.replace(values_[tensor], copies[copy]);
      }
      if (op.is(kYield)) return rewriter.operands_of(op);
      if (is_loop(op)) {
        rewriter.rewrite(op, [&](Rewriter&, const Op&, const Values& operands) {
          const auto body = [&] { return bodies_.at(run.task)->build(rewriter, choices.modes[run.task]); };
          return rewriter.builder().add_with_regions(*op.def, {body}, operands, op.attributes);
        });
      } else if (moves && run_counts[run.task] == 1) {
        rewriter.move(positions_[run.task]);
      } else {
        rewriter.rewrite(op);
      }
      if (run_counts[run.task] == 1) continue;
      for (size_t i = 0; i < op.results.size(); ++i) {
        const Value made = copies[run.first_output + i] = rewriter[op.result(i)];
        if (!timeline.copies[run.first_output + i].is_parked) continue;
        rewriter.builder().location = op.location;
        parked[op.result(i)] = to_host(made);
      }
      if (has_run[run.task]) mark_recomputed(rewriter[op.result()].op());
      has_run[run.task] = true;
    }
    return {};
  }

  std::optional<Rematerializer> search;

 private:
  void find_slots(const Block& block) {
    std::unordered_map<std::string_view, Value> reads;
    for (const auto& op : block) {
      if (op->is(kRead)) reads[op->attributes.text("state")] = op->result();
    }
    for (const auto& op : block) {
      if (op->is(kWrite)) replaces_[op->operands[0]] = reads[op->attributes.text("state")];
      if (!op->is(kOutput) && !op->is(kReport) && !op->is(kPause)) continue;
      for (const Value operand : op->operands) replaces_[operand];
    }
  }

  void keep_exact(const Tie& tie) {
    const auto task_of = [&](const Op* op) { return static_cast<int32_t>(position_of(ops_, op)); };
    graph_.tasks[task_of(tie.test)].is_repeatable = false;
    for (const Op* sum : tie.sums) graph_.tasks[task_of(sum)].is_unique_until.push_back(task_of(tie.test));
  }

  bool exchanges_in_turn(int32_t task) const {
    return is_collective(*ops_[task]) && !graph_.tasks[task].is_on_demand;
  }

  void mark_fetches(const Fetches& fetches) {
    int64_t fetched = 0;
    for (int32_t id = 1; id < std::ssize(ops_); ++id) {
      if (!fetches.transient.contains(*ops_[id])) continue;
      Task& task = graph_.tasks[id];
      task.is_on_demand = task.is_repeatable = true;
      task.keeps_place = false;
      fetched += task.transfer_time > 0 ? ops_[id]->type().bytes() : 0;
    }
    for (Task& task : graph_.tasks)
      task.lasts = task.is_on_demand && graph_.bytes[task.outputs[0]] <= fetched / kLastingShare;
  }

  void add_unparkers() {
    if (!settings_.traits.has_host_memory || settings_.memory.parked_bytes == 0) return;
    graph_.max_parked_bytes = settings_.memory.parked_bytes;
    graph_.unparkers.assign(values_.size(), -1);
    for (int32_t id = 1; id < std::ssize(ops_); ++id) {
      if (graph_.tasks[id].is_on_demand || holds_collective(*ops_[id])) continue;
      for (const int32_t tensor : Ids(graph_.tasks[id].outputs)) {
        if (graph_.bytes[tensor] == 0) continue;
        graph_.unparkers[tensor] = static_cast<int32_t>(graph_.tasks.size());
        graph_.tasks.push_back(
            {.outputs = {tensor},
             .transfer_time = kOneWayShare * copy_time(bytes_of(values_[tensor]), settings_.traits),
             .is_on_demand = true,
             .lasts = true});
      }
    }
  }

  void add_tensor(Value value, bool in_arena) {
    tensors_[value] = static_cast<int32_t>(values_.size());
    graph_.tasks.back().outputs.push_back(tensors_[value]);
    graph_.bytes.push_back(in_arena ? value.type().bytes() : 0);
    values_.push_back(value);
  }

  void add_task(const Op& op, const Ties& ties) {
    Task& task = graph_.tasks.emplace_back();
    ops_.push_back(&op);
    const Values uses = uses_of(op);
    for (const Value use : uses) {
      const auto tensor = tensors_.find(use);
      if (tensor != tensors_.end() && !contains(task.inputs, tensor->second))
        task.inputs.push_back(tensor->second);
    }
    for (const Value result : op.all_results()) add_tensor(result, !replaces_.contains(result));
    task.is_repeatable = !op.results.empty() && !replaces_.contains(op.result()) && !holds_collective(op);
    task.keeps_place = op.results.empty() ? !op.is(kPause) : op.result()->is_recomputed;
    task.is_pause = op.is(kPause);
    task.transfer_time = transfer_time(op, settings_.traits) * (is_host_copy(op) ? kOneWayShare : 1);
    task.writes_back = op.is(kToHost);
    const auto may_overwrite = [&](Value input, int64_t output) {
      if (tensors_.contains(input) && graph_.bytes[task.outputs[output]] > 0)
        task.overwrites.emplace_back(position_of(task.inputs, tensors_[input]), output);
    };
    if (op.is(kFused)) {
      task.modes[0].time = fused_time(op, uses, settings_.traits);
      if (settings_.memory.cuts_finely && !settings_.traits.reads_operands_unpacked)
        task.modes[0].workspace_bytes = packed_weight_bytes(op);
      for (const Value input : read_in_place(op, uses)) may_overwrite(input, 0);
    } else if (takes_bucket(op)) {
      for (int64_t i = 0; i < std::ssize(op.operands); ++i) may_overwrite(op.operands[i], i);
    } else if (is_loop(op)) {
      const int64_t carried = op.attributes.integer("carried");
      for (int64_t i = 0; i < carried; ++i) may_overwrite(op.operands[i], i);
      const auto& body = bodies_[std::ssize(ops_) - 1] =
          std::make_unique<OfBlock>(op.regions[0], carried, ties, settings_);
      task.modes.clear();
      for (const Rematerializer::Rung& rung : body->search->rungs())
        task.modes.push_back(
            {rung.peak_bytes, rung.time * static_cast<double>(op.attributes.integer("trips"))});
    }
  }

  /// An update can only overwrite the old value once that has been read.
  void keep_update_after_reads(int32_t task, const std::vector<Ids>& earlier_readers) {
    const auto update = ops_[task]->is(kFused) ? replaces_.find(ops_[task]->result()) : replaces_.end();
    if (update != replaces_.end() && tensors_.contains(update->second))
      graph_.tasks[task].follows = earlier_readers[tensors_.at(update->second)];
  }

  /// Makes the users of a collective follow enough other work to hide its time, so that they are not moved
  /// earlier. Under a budget they follow no later task than the next collective.
  void leave_time_for_exchange(int32_t collective, const std::vector<Ids>& readers) {
    double left = kExchangeLaunches * settings_.traits.launch_time;
    std::set<int32_t> users;
    for (const int32_t output : graph_.tasks[collective].outputs) {
      left += kExchangeMoves * bytes_of(values_[output]) * settings_.traits.byte_time;
      users.insert(readers[output].begin(), readers[output].end());
    }
    int32_t cover = collective;
    while (!users.empty() && cover + 1 < *users.begin() && left > 0) {
      ++cover;
      const bool stops = exchanges_in_turn(cover) && settings_.memory.min_bytes == 0;
      left = stops ? 0 : left - graph_.tasks[cover].modes[0].time;
    }
    for (const int32_t user : users) {
      // The other work may itself wait for a pause.
      if (deadlines_[*ops_[user]] == 0) graph_.tasks[user].follows.push_back(cover);
    }
  }

  /// Late values are read after their pauses, and state is written after the last.
  void order_around_pauses(const std::vector<Ids>& readers) {
    Ids pauses;
    Ids collectives;
    ValueSet written;
    std::vector<bool> is_needed{true};
    for (int32_t task = 1; task < std::ssize(ops_); ++task) {
      const Op& op = *ops_[task];
      is_needed.push_back(deadlines_[op] > 0);
      if (op.is(kWrite)) written.insert(op.operands[0]);
      if (exchanges_in_turn(task)) collectives.push_back(task);
      if (!op.is(kPause)) continue;
      if (!pauses.empty()) graph_.tasks[task].follows.push_back(pauses.back());
      pauses.push_back(task);
    }
    if (pauses.empty()) return;
    for (const int32_t given : graph_.tasks[0].outputs) {
      const int64_t arrival = arrival_of(values_[given].op());
      if (arrival == 0) continue;
      for (const int32_t reader : readers[given]) graph_.tasks[reader].follows.push_back(pauses[arrival - 1]);
    }
    for (Task& task : std::span(graph_.tasks).subspan(1)) {
      if (!task.outputs.empty() && written.contains(values_[task.outputs[0]]))
        task.follows.push_back(pauses.back());
    }
    hurry_pauses(graph_, pauses.back(), is_needed, collectives);
  }

  Settings settings_;
  Deadlines deadlines_;
  TaskGraph graph_;
  std::vector<const Op*> ops_;           ///< By task.
  std::vector<size_t> positions_;        ///< In the block, by task.
  std::vector<size_t> given_positions_;  ///< In the block, of the first tensors.
  Values values_;                        ///< By tensor.
  ValueMap<int32_t> tensors_;
  /// The values that are computed straight into a slot, and what each overwrites there, if anything.
  ValueMap<Value> replaces_;
  std::map<int64_t, std::unique_ptr<OfBlock>> bodies_;
};

Schedules::Schedules(const Function& function, const Settings& settings) : function_(function) {
  for (const auto& op : function.body) {
    user_check(op->results.empty() || is_given(*op) || op->is(kFused) || is_loop(*op) || is_collective(*op) ||
                   is_host_copy(*op),
               op->location, "{}: run the fuse pass first", op->def->name);
  }
  body_ = std::make_unique<OfBlock>(function.body, 0, Ties(function), settings);
}

Schedules::~Schedules() = default;

size_t Schedules::count() const { return body_->search->rungs().size(); }

double Schedules::time(size_t index) const { return body_->search->rungs()[index].time; }

int64_t Schedules::peak_bytes(size_t index) const { return body_->search->rungs()[index].peak_bytes; }

std::unique_ptr<Function> Schedules::build(size_t index) const {
  auto function = std::make_unique<Function>(Function{.name = function_.name, .sizes = function_.sizes});
  {
    Builder builder(*function);
    Rewriter rewriter(builder);
    body_->build(rewriter, index);
  }
  prune_scans(*function);
  return function;
}

void schedule(Function& function, const Settings& settings) {
  const Schedules schedules(function, settings);
  {
    Rewriter rewriter(function);
    schedules.body_->build(rewriter, schedules.count() - 1, true);
  }
  prune_scans(function);
}

}  // namespace gradplan::passes
