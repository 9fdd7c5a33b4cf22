#include "passes/memory/schedule.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <unordered_set>

#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/indexing.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/cost.h"
#include "passes/fusion/storage.h"
#include "passes/memory/rematerialize.h"
#include "passes/simplify/prune_scans.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// An exchange, in launches of a kernel and in moves of its bytes to memory.
constexpr double kExchangeLaunches = 20;
constexpr double kExchangeMoves = 20;

bool is_given(const Op& op) { return op.is(kInput) || op.is(kRead) || op.is(kTensor) || op.is(kArgument); }

/// The stored values that a fused op reads only at the position that it writes.
Values read_in_place(const Op& fused) {
  ValueSet elsewhere;
  for (const auto& op : std::views::reverse(fused.regions[0])) {
    if (op->is(kYield) || (op->def->kind == OpKind::elementwise && !elsewhere.contains(op->result())))
      continue;
    elsewhere.insert(op->operands.begin(), op->operands.end());
  }
  Values values = captured_by(fused);
  std::erase_if(values, [&](Value value) {
    return elsewhere.contains(value) || value.type() != fused.type() ||
           value->layout != fused.result()->layout;
  });
  return values;
}

}  // namespace

/// A block as a task graph. The first task stands for all that the block is given.
class Schedules::OfBlock {
 public:
  /// The first `carried` values that the block yields, and the arguments for them, are the loop's own memory.
  OfBlock(const Block& block, int64_t carried, const Settings& settings)
      : block_(block), settings_(settings) {
    for (int64_t i = 0; i < carried; ++i) replaces_[yielded_by(block)[i]] = block[i]->result();
    find_slots();
    graph_.tasks.push_back({.is_repeatable = false});
    ops_.push_back(nullptr);
    for (const auto& op : block) {
      if (is_given(*op)) add_tensor(op->result(), op->is(kArgument) && std::ssize(values_) >= carried);
    }
    for (const auto& op : block) {
      if (!is_given(*op)) add_task(*op);
    }
    keep_updates_after_reads();
    for (int32_t task = 1; task < std::ssize(ops_); ++task) {
      if (is_collective(*ops_[task])) leave_time_for_exchange(task);
    }
    search.emplace(std::move(graph_), settings.memory.recompute_share, settings.memory.min_bytes);
  }

  /// Builds the block's ops, and gives what it yields.
  Values build(Rewriter& rewriter, size_t rung) const {
    const Choices choices = search->choices_for(rung);
    const Timeline timeline = search->play(choices);
    Values copies(timeline.copies.size());
    std::vector<bool> has_run(ops_.size());
    for (const auto& op : block_) {
      if (is_given(*op)) rewriter.rewrite(*op);
      if (is_given(*op)) copies[tensors_.at(op->result())] = rewriter[op->result()];
    }
    for (const Timeline::Run& run : timeline.runs) {
      if (!run.is_needed || run.task == 0) continue;
      const Op& op = *ops_[run.task];
      for (const int32_t copy : timeline.inputs_of(run))
        rewriter.replace(values_[timeline.copies[copy].tensor], copies[copy]);
      if (op.is(kYield)) return rewriter.operands_of(op);
      rewriter.rewrite(op, [&](Rewriter&, const Op&, const Values& operands) {
        if (!is_loop(op)) return rewriter.copy(op, operands);
        const auto body = [&] { return bodies_.at(run.task)->build(rewriter, choices.modes[run.task]); };
        return rewriter.builder().add_with_regions(*op.def, {body}, operands, op.attributes);
      });
      for (size_t i = 0; i < op.results.size(); ++i) copies[run.first_output + i] = rewriter[op.result(i)];
      if (has_run[run.task]) mark_recomputed(rewriter[op.result()].op());
      has_run[run.task] = true;
    }
    return {};
  }

  std::optional<Rematerializer> search;

 private:
  void find_slots() {
    std::map<std::string, Value> reads;
    for (const auto& op : block_) {
      if (op->is(kRead)) reads[op->attributes.text("state")] = op->result();
    }
    for (const auto& op : block_) {
      if (op->is(kWrite)) replaces_[op->operands[0]] = reads[op->attributes.text("state")];
      if (op->is(kOutput) || op->is(kReport)) replaces_[op->operands[0]];
    }
  }

  void add_tensor(Value value, bool in_arena) {
    tensors_[value] = static_cast<int32_t>(values_.size());
    graph_.tasks.back().outputs.push_back(tensors_[value]);
    graph_.bytes.push_back(in_arena ? value.type().bytes() : 0);
    values_.push_back(value);
  }

  void add_task(const Op& op) {
    Task& task = graph_.tasks.emplace_back();
    ops_.push_back(&op);
    for (const Value use : uses_of(op)) {
      if (tensors_.contains(use) && !contains(task.inputs, tensors_[use]))
        task.inputs.push_back(tensors_[use]);
    }
    for (const Value result : op.all_results()) add_tensor(result, !replaces_.contains(result));
    task.is_repeatable = !op.results.empty() && !replaces_.contains(op.result()) && !holds_collective(op);
    task.keeps_place = op.results.empty() || op.result()->is_recomputed;
    const auto may_overwrite = [&](Value input, int64_t output) {
      if (tensors_.contains(input) && graph_.bytes[task.outputs[output]] > 0)
        task.overwrites.emplace_back(position_of(task.inputs, tensors_[input]), output);
    };
    if (op.is(kFused)) {
      task.modes[0].time = fused_time(op, settings_.traits);
      for (const Value input : read_in_place(op)) may_overwrite(input, 0);
    } else if (takes_bucket(op)) {
      for (int64_t i = 0; i < std::ssize(op.operands); ++i) may_overwrite(op.operands[i], i);
    } else if (is_loop(op)) {
      const int64_t carried = op.attributes.integer("carried");
      for (int64_t i = 0; i < carried; ++i) may_overwrite(op.operands[i], i);
      const auto& body = bodies_[std::ssize(ops_) - 1] =
          std::make_unique<OfBlock>(op.regions[0], carried, settings_);
      task.modes.clear();
      for (const Rematerializer::Rung& rung : body->search->rungs())
        task.modes.push_back(
            {rung.peak_bytes, rung.time * static_cast<double>(op.attributes.integer("trips"))});
    }
  }

  /// An update can only overwrite the old value once that has been read.
  void keep_updates_after_reads() {
    ValueMap<Ids> readers;
    for (int32_t task = 1; task < std::ssize(ops_); ++task) {
      const auto update = ops_[task]->is(kFused) ? replaces_.find(ops_[task]->result()) : replaces_.end();
      if (update != replaces_.end()) graph_.tasks[task].follows = readers[update->second];
      for (const int32_t input : graph_.tasks[task].inputs) readers[values_[input]].push_back(task);
    }
  }

  /// Keeps the users of a collective from being hurried ahead of the work that hides its time. When every
  /// byte counts, they wait for the next collective at most.
  void leave_time_for_exchange(int32_t collective) {
    const Ids& outputs = graph_.tasks[collective].outputs;
    double left = kExchangeLaunches * settings_.traits.launch_time;
    for (const int32_t output : outputs)
      left += kExchangeMoves * bytes_of(values_[output]) * settings_.traits.byte_time;
    int32_t cover = collective;
    for (int32_t id = collective + 1; id < std::ssize(ops_); ++id) {
      Task& task = graph_.tasks[id];
      if (std::ranges::find_first_of(task.inputs, outputs) != task.inputs.end()) {
        task.follows.push_back(cover);
        left = 0;
      } else if (left > 0) {
        cover = id;
        left = is_collective(*ops_[id]) && settings_.memory.min_bytes == 0 ? 0 : left - task.modes[0].time;
      }
    }
  }

  const Block& block_;
  Settings settings_;
  TaskGraph graph_;
  std::vector<const Op*> ops_;  ///< By task.
  Values values_;               ///< By tensor.
  ValueMap<int32_t> tensors_;
  /// The values that are computed straight into a slot, and what each overwrites there, if anything.
  ValueMap<Value> replaces_;
  std::map<int64_t, std::unique_ptr<OfBlock>> bodies_;
};

Schedules::Schedules(const Function& function, const Settings& settings) : function_(function) {
  for (const auto& op : function.body) {
    user_check(op->results.empty() || is_given(*op) || op->is(kFused) || is_loop(*op) || is_collective(*op),
               op->location, "{}: run the fuse pass first", op->def->name);
  }
  body_ = std::make_unique<OfBlock>(function.body, 0, settings);
}

Schedules::~Schedules() = default;

size_t Schedules::count() const { return body_->search->rungs().size(); }

double Schedules::time(size_t index) const { return body_->search->rungs()[index].time; }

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
  const std::unique_ptr<Function> smallest = schedules.build(schedules.count() - 1);
  function.body = std::move(smallest->body);
  function.ids = smallest->ids;
  for (Op* op : all_ops(function.body)) op->function = &function;
}

}  // namespace gradplan::passes
