#include "tools/run/run.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <system_error>

#include "plan/collectives.h"
#include "plan/launches.h"
#include "plan/plan_file.h"
#include "runtime/cpu/cores.h"
#include "runtime/instance.h"
#include "runtime/pins.h"
#include "support/file.h"
#include "support/units.h"
#include "tools/run/destinations.h"
#include "tools/run/divergence.h"
#include "tools/run/feed.h"
#include "tools/run/hyperparameters.h"
#include "tools/run/profile.h"
#include "tools/run/progress.h"
#include "tools/run/ranges.h"
#include "tools/run/results.h"
#include "tools/run/signals.h"
#include "tools/run/state_file.h"
#include "tools/run/stepper.h"

namespace gradplan::run {
namespace {

/// About 8 MB of JSON.
constexpr size_t kTracedLaunches = 50'000;

class Run {
 public:
  Run(const Arguments& arguments, std::shared_ptr<const plan::Plan> plan, io::Checkpoint loaded,
      ReplicaGroup& replicas)
      : arguments_(arguments),
        replicas_(replicas),
        loaded_(std::move(loaded)),
        plan_(std::move(plan)),
        entry_index_(arguments.entry ? runtime::find_entry(*plan_, *arguments.entry) : 0),
        training_(plan::trains(*plan_, plan_->entries[entry_index_])),
        // A run of no steps only saves the state, and needs no data.
        sources_(arguments.steps == 0 && arguments.inputs.empty()
                     ? Sources(plan_->entries[entry_index_].variants[0].inputs.size())
                     : open_inputs(plan_->entries[entry_index_], arguments)),
        entry_(fit_to_files(plan_->entries[entry_index_], sources_, replicas.size())),
        batching_(plan_batches(entry_, sources_, replicas.size())),
        feed_(entry_, sources_, batching_),
        shuffled_(training_ && batching_.is_data_set() && arguments.epochs) {}

  void execute() {
    check_ranks();
    check_batches();
    start_instance();
    Results results(entry_, batching_, !training_ && batching_.is_data_set(), arguments_.output.has_value());
    BatchCursor cursor(batching_, training_ ? resume_training() : Position{},
                       shuffled_ ? std::optional(record_.seed) : std::nullopt, replicas_.rank());
    if (training_ && !batching_.serves_every_row()) {
      note(fmt::format("skipping the short last batch ({}) of each epoch; {} to use it",
                       counted(batching_.leftover_rows(), "example"),
                       way_to_serve_leftover(entry_, batching_)));
    }
    const int64_t steps =
        arguments_.steps ? *arguments_.steps : cursor.steps_to_finish(arguments_.epochs.value_or(1));
    if (replicas_.size() > 1) start_together(cursor.position(), steps);
    if (arguments_.state && (arguments_.save_state || (training_ && steps > 0))) admit_loaded_state();
    if (training_) explain_schedulers();
    take_steps(cursor, steps, results);
    if (arguments_.save_state || (training_ && steps > 0)) check_and_save();
    if (!replicas_.is_leader()) return;
    const std::optional<double> loss = steps > 0 ? results.loss() : std::nullopt;
    write_results(results.take());
    if (loss) require_sound_ending(results.loss_name(), *loss);
  }

 private:
  void check_ranks() const {
    const bool exchanges = std::ranges::any_of(entry_.variants, plan::has_collectives);
    const bool is_sharded =
        std::ranges::any_of(plan_->state, [](const auto& slot) { return slot.variable.is_sharded(); });
    const bool needs_all = (exchanges && arguments_.steps != 0) || (is_sharded && arguments_.save_state);
    user_check(!needs_all || replicas_.size() == plan_->replicas,
               "the plan is for {0} replicas, and this run needs them all: start it with mpirun -np {0}",
               plan_->replicas);
    user_check(replicas_.size() == 1 || exchanges || !training_,
               "the entry '{}' trains but averages no gradient, so the ranks would drift apart", entry_.name);
  }

  void start_together(const Position& start, int64_t steps) {
    std::vector<size_t> slots(plan_->state.size());
    std::iota(slots.begin(), slots.end(), 0);
    instance_->share_state(slots);
    replicas_.expect_same_run(fmt::format("{} {} {} {} {} {} {} {} {} {} {} {}", entry_.name, steps,
                                          start.step, start.epoch, start.row, record_.seed, shuffled_,
                                          batching_.rows, batching_.batch, arguments_.save_state.has_value(),
                                          arguments_.save_every.value_or(0), arguments_.output.has_value()));
    if (!batching_.is_data_set() && batching_.in_lockstep > 1 && batching_.batch > 1)
      note(fmt::format("the inputs are a single batch, so all {} ranks take the same one", replicas_.size()));
  }

  void check_batches() const {
    if (!batching_.serves_every_row()) {
      // An evaluation that left examples out would be wrong, unless --steps was to stop before them anyway.
      const int64_t full_batches = batching_.rows / batching_.step_rows();
      const bool can_skip = training_ || (arguments_.steps && *arguments_.steps <= full_batches);
      user_check(can_skip && full_batches > 0,
                 "{} in batches of {} leave a last batch of {}, and the entry '{}' has no variant for it; {}",
                 counted(batching_.rows, "example"), batching_.batch * batching_.in_lockstep,
                 batching_.leftover_rows(), entry_.name, way_to_serve_leftover(entry_, batching_));
    }
    user_check(
        !training_ || !batching_.is_data_set() || batching_.rows == batching_.step_rows() ||
            arguments_.steps || arguments_.epochs,
        "the inputs are a data set of {} examples in batches of {}: say how long to train, with --epochs N "
        "(shuffled) or --steps N (in file order)",
        batching_.rows, batching_.batch);
  }

  void start_instance() {
    record_ = take_record(loaded_);
    hyperparameters_ = choose_hyperparameters(*plan_, arguments_, record_);
    record_.seed = arguments_.seed.value_or(record_.seed);
    instance_.emplace(
        plan_,
        runtime::Options{.seed = record_.seed,
                         .threads = arguments_.threads.value_or(replicas_.default_threads()),
                         .traced_launches = arguments_.trace || arguments_.profile ? kTracedLaunches : 0,
                         .communicator = replicas_.communicator(),
                         .device = replicas_.device()});
    divergence_.emplace(*instance_, entry_);
    if (arguments_.state) load_state(loaded_, arguments_.partial_state, *instance_);
    for (const auto& [name, value] : hyperparameters_) instance_->write_state(name, value);

    if (arguments_.threads && plan_->target != plan::Target::cpu) {
      note("--threads has no effect on a plan for cuda");
    } else if (arguments_.threads > plan_->max_threads) {
      note(fmt::format("using {}, not {}: the plan has workspaces for no more; compile with --max-threads {}",
                       counted(plan_->max_threads, "thread"), *arguments_.threads, *arguments_.threads));
    }
  }

  /// Makes the loaded record this run's, and says where the two differ.
  Position resume_training() {
    record_hyperparameters(*plan_, arguments_, hyperparameters_, record_);
    int64_t& row = record_.position.row;
    const DataIdentity data{entry_.name, row != 0 || arguments_.save_state ? feed_.fingerprint() : "",
                            shuffled_ ? fmt::format("shuffled with seed {}", record_.seed) : "file"};
    if (row != 0 &&
        (data != record_.data || row >= batching_.served_rows() || row % batching_.step_rows() != 0)) {
      note(
          "the state was saved partway through another entry, data set or order; starting from the first "
          "batch");
      row = 0;
    }
    record_.data = data;
    return record_.position;
  }

  /// A plan saved before its scheduler was first stepped had to guess the interval, so this says what it
  /// took.
  void explain_schedulers() const {
    if (!batching_.is_data_set() || record_.position.step > 0) return;
    for (const auto& [name, value] : hyperparameters_) {
      if (!name.ends_with("scheduler_interval") || value.value(0) != 1 || arguments_.settings.contains(name))
        continue;
      note(fmt::format("the scheduler advances after each step; if it is meant for epochs, add --set {}={}",
                       name, ceil_div(batching_.served_rows(), batching_.step_rows())));
    }
  }

  void admit_loaded_state() {
    const std::string fault = replicas_.first_failure(divergence_->admit_loaded_state());
    if (!fault.empty())
      throw runtime::SharedFailure(fmt::format("cannot go on from '{}': {}", loaded_.path, fault));
  }

  void take_steps(BatchCursor& cursor, int64_t steps, Results& results) {
    defer_stop_signals();
    const int64_t first_step = cursor.position().step;
    Progress progress(entry_.name, first_step, first_step + steps);
    int64_t done = 0;
    Stepper stepper(*instance_, entry_index_, feed_, cursor, steps);
    for (; done < steps && !is_stopping_; ++done) {
      const int64_t examples = take_step(stepper, cursor, results, training_ && done > 0);
      cursor.advance();
      const int64_t step = cursor.position().step;
      if (training_) record_.position = cursor.position();
      const std::optional<double> loss = results.loss();
      if (training_ && loss) check_loss(*loss);
      if (arguments_.save_every && step % *arguments_.save_every == 0 && done + 1 < steps) check_and_save();
      progress.advance(examples, loss);
    }
    if (!training_ && done < steps)
      throw runtime::SharedFailure(
          fmt::format("interrupted after {} of {} batches; no outputs were written", done, steps));
    progress.finish();
    if (done < steps) note(fmt::format("interrupted after step {}", first_step + done));
  }

  /// Returns how many examples the ranks have taken. A failed step changes nothing, so the work of the steps
  /// before it can still be saved.
  int64_t take_step(Stepper& stepper, const BatchCursor& cursor, Results& results, bool has_progress) {
    const Batch batch = cursor.batch();
    ReplicaGroup::StepStatus status;
    try {
      stepper.run(batch, results.pointers());
    } catch (const runtime::DataError& error) {
      status.failure = error.what() +
                       feed_.locate(cursor.batch_of(error.rank().value_or(replicas_.rank())), error.status());
    }
    status.wants_to_stop = stop_requested();
    status = replicas_.gather_step(status, results.combined());
    is_stopping_ = status.wants_to_stop;
    if (!status.failure.empty()) {
      if (has_progress && arguments_.save_state) {
        check_and_save();
        status.failure += fmt::format("; the state after step {} is in '{}'", cursor.position().step,
                                      *arguments_.save_state);
      }
      throw runtime::SharedFailure(status.failure);
    }
    results.start_step();
    int64_t examples = 0;
    for (int64_t rank = 0; rank < cursor.busy_ranks(); ++rank) {
      replicas_.copy_outputs_of(rank, results.combined());
      results.add(cursor.batch_of(rank));
      examples += cursor.batch_of(rank).rows;
    }
    return examples;
  }

  void check_loss(double loss) {
    stop_for(divergence_->check_loss(loss));
    if (std::isfinite(loss)) return;
    const std::string fault = replicas_.first_failure(divergence_->check_state());
    if (!fault.empty()) stop_for(fmt::format("{}, and the loss is {}", fault, loss));
    if (!first_nan_step_ && !divergence_->skips_bad_steps()) first_nan_step_ = record_.position.step;
  }

  /// Reports at the end a bad loss that harmed no state, and so did not stop the run.
  void require_sound_ending(const std::string& name, double loss) const {
    if (first_nan_step_) {
      throw runtime::SharedFailure(
          fmt::format("'{}' was nan at step {}; the state stayed finite, and the run's files were written",
                      name, *first_nan_step_));
    }
    // An infinity, or the NaN of a single call, can be the true result of an entry that does not train.
    if (training_ ? !std::isfinite(loss) : batching_.is_data_set() && std::isnan(loss))
      throw runtime::SharedFailure(
          fmt::format("the run ended with '{}' at {}; its files were written", name, loss));
  }

  void check_and_save() {
    stop_for(replicas_.first_failure(divergence_->check_state()));
    if (!arguments_.save_state) return;
    save_state(*arguments_.save_state, *instance_, record_, loaded_, replicas_);
    saved_step_ = record_.position.step;
  }

  /// Every rank has the same fault, or none.
  void stop_for(std::string fault) const {
    if (fault.empty()) return;
    if (training_) fault += fmt::format(" at step {}", record_.position.step);
    if (saved_step_) {
      fault += fmt::format("; the state after step {} is in '{}'", *saved_step_,
                           arguments_.save_state.value_or(""));
    } else if (arguments_.save_state) {
      fault += fmt::format("; '{}' was not written", *arguments_.save_state);
    }
    throw runtime::SharedFailure(fault);
  }

  void write_results(const std::map<std::string, io::HostTensor>& outputs) const {
    if (arguments_.output) io::write_safetensors(*arguments_.output, outputs);
    if (arguments_.trace) {
      const std::string json = instance_->trace_json();
      write_file_atomically(*arguments_.trace, std::as_bytes(std::span(json)));
    }
    std::string text = scalar_lines(entry_, outputs);
    if (arguments_.profile) {
      const int64_t asked = arguments_.threads.value_or(replicas_.default_threads());
      text += profile_text(
          *plan_, instance_->trace_json(),
          static_cast<int>(std::min<int64_t>(asked > 0 ? asked : available_cores(), plan_->max_threads)));
    }
    if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
      user_error("cannot write to standard output: {}", std::generic_category().message(errno));
    }
  }

  const Arguments& arguments_;
  ReplicaGroup& replicas_;
  io::Checkpoint loaded_;  ///< Empty without --state.
  std::shared_ptr<const plan::Plan> plan_;
  size_t entry_index_;
  bool training_;
  Sources sources_;
  plan::Entry entry_;
  Batching batching_;
  Feed feed_;
  bool shuffled_;
  bool is_stopping_ = false;  ///< Some rank has had a signal.
  std::optional<int64_t> saved_step_;
  std::optional<int64_t> first_nan_step_;
  Hyperparameters hyperparameters_;
  RunRecord record_;  ///< An entry that does not train passes the loaded position on unchanged.
  std::optional<runtime::Instance> instance_;
  std::optional<Divergence> divergence_;
};

}  // namespace

void run(const Arguments& arguments) {
  if (arguments.pin) {
    plan::Plan pinned = plan::load(arguments.plan);
    check_writable(*arguments.pin);
    runtime::pin_ways(pinned, {});
    plan::save(pinned, *arguments.pin);
    return;
  }
  auto plan = std::make_shared<const plan::Plan>(plan::load(arguments.plan));
  ReplicaGroup replicas(*plan, arguments);
  check_names(*plan, arguments);
  io::Checkpoint loaded = arguments.state ? io::read_checkpoint(*arguments.state) : io::Checkpoint();
  if (replicas.is_leader()) check_destinations(arguments, loaded);
  Run(arguments, std::move(plan), std::move(loaded), replicas).execute();
}

}  // namespace gradplan::run
