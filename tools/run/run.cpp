#include "tools/run/run.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <system_error>

#include "runtime/base/units.h"
#include "runtime/cpu/cores.h"
#include "runtime/instance.h"
#include "runtime/plan/collectives.h"
#include "runtime/plan/plan_file.h"
#include "runtime/plan/report.h"
#include "tools/run/feed.h"
#include "tools/run/profile.h"
#include "tools/run/progress.h"
#include "tools/run/results.h"
#include "tools/run/signals.h"
#include "tools/run/state_file.h"
#include "tools/run/stepper.h"

namespace gradplan::run {
namespace {

/// About 8 MB of JSON.
constexpr size_t kTracedLaunches = 50'000;

/// Finds out now, and not after hours, that a result cannot be written or would replace something else.
void check_destinations(const Arguments& arguments) {
  std::vector<std::pair<std::string, std::string>> taken{{"the plan", arguments.plan}};
  for (const auto& [name, path] : arguments.inputs) taken.emplace_back("--input " + name, path);
  const auto claim = [&](const char* flag, const std::optional<std::string>& path) {
    if (!path) return;
    for (const auto& [owner, other] : taken) {
      user_check(!is_same_file(*path, other), "{} and {} are the same file, '{}'", flag, owner, *path);
    }
    check_writable(*path);
    taken.emplace_back(flag, *path);
  };
  claim("--save-state", arguments.save_state);  // It alone may replace the --state file.
  if (arguments.state) taken.emplace_back("--state", *arguments.state);
  claim("--output", arguments.output);
  claim("--trace", arguments.trace);
}

class Run {
 public:
  Run(const Arguments& arguments, std::shared_ptr<const plan::Plan> plan, Team& team)
      : arguments_(arguments),
        team_(team),
        plan_(std::move(plan)),
        entry_index_(arguments.entry ? runtime::find_entry(*plan_, *arguments.entry) : 0),
        entry_(plan_->entries[entry_index_]),
        training_(plan::trains(*plan_, entry_)),
        // A run of no steps only saves the state, and needs no data.
        sources_(arguments.steps == 0 && arguments.inputs.empty() ? Sources(entry_.variants[0].inputs.size())
                                                                  : open_inputs(entry_, arguments)),
        batching_(plan_batches(entry_, sources_, team.size())),
        feed_(entry_, sources_, batching_),
        shuffled_(training_ && batching_.is_data_set() && arguments.epochs) {}

  void execute() {
    check_ranks();
    check_batches();
    start_instance();
    Results results(entry_, batching_, !training_ && batching_.is_data_set(), arguments_.output.has_value());
    Walk walk(batching_, training_ ? resume_training() : Position{},
              shuffled_ ? std::optional(record_.seed) : std::nullopt, team_.rank());
    if (training_ && !batching_.serves_every_row()) {
      note(fmt::format("skipping the short last batch ({}) of each epoch; {} to use it",
                       counted(batching_.leftover_rows(), "example"),
                       way_to_serve_leftover(entry_, batching_)));
    }
    const int64_t steps =
        arguments_.steps ? *arguments_.steps : walk.steps_to_finish(arguments_.epochs.value_or(1));
    if (team_.size() > 1) start_together(walk.position(), steps);
    take_steps(walk, steps, results);
    save();
    if (team_.is_leader()) write_results(results.take());
  }

 private:
  void check_ranks() const {
    const bool exchanges = std::ranges::any_of(entry_.variants, plan::has_collectives);
    const bool is_sharded =
        std::ranges::any_of(plan_->state, [](const auto& slot) { return slot.variable.is_sharded(); });
    const bool needs_all = (exchanges && arguments_.steps != 0) || (is_sharded && arguments_.save_state);
    user_check(!needs_all || team_.size() == plan_->replicas,
               "the plan is for {0} replicas, and this run needs them all: start it with mpirun -np {0}",
               plan_->replicas);
    user_check(team_.size() == 1 || exchanges || !training_,
               "the entry '{}' trains but averages no gradient, so the ranks would drift apart", entry_.name);
  }

  void start_together(const Position& start, int64_t steps) {
    std::vector<size_t> slots(plan_->state.size());
    std::iota(slots.begin(), slots.end(), 0);
    instance_->share_state(slots);
    team_.expect_same_run(fmt::format("{} {} {} {} {} {} {} {} {} {} {} {}", entry_.name, steps, start.step,
                                      start.epoch, start.row, record_.seed, shuffled_, batching_.rows,
                                      batching_.batch, arguments_.save_state.has_value(),
                                      arguments_.save_every.value_or(0), arguments_.output.has_value()));
    if (!batching_.is_data_set() && batching_.in_lockstep > 1 && batching_.batch > 1)
      note(fmt::format("the inputs are a single batch, so all {} ranks take the same one", team_.size()));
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
    hyperparameters_ = hyperparameter_values(*plan_, arguments_);
    std::optional<io::TensorFile> state;
    if (arguments_.state) {
      state = io::read_tensor_file(*arguments_.state);
      record_ = read_record(*state);
    }
    record_.seed = arguments_.seed.value_or(record_.seed);
    instance_.emplace(
        plan_,
        runtime::Options{.seed = record_.seed,
                         .threads = arguments_.threads.value_or(team_.default_threads()),
                         .traced_launches = arguments_.trace || arguments_.profile ? kTracedLaunches : 0,
                         .communicator = team_.communicator(),
                         .device = team_.device()});
    if (state) load_state(*state, arguments_.partial_state, *instance_);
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
    const auto earlier = std::exchange(record_.hyperparameters, {});
    for (const auto& [name, value] : hyperparameters_) {
      const std::string text = io::element_text(value.data.data(), io::encoding_of(value.type.dtype));
      record_.hyperparameters[name] = text;
      if (earlier.contains(name) && earlier.at(name) != text && !arguments_.settings.contains(name)) {
        note(fmt::format(
            "{0} is the plan's {1}, but the state was trained with {2}; --set {0}={2} would keep that", name,
            text, earlier.at(name)));
      }
    }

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

  void take_steps(Walk& walk, int64_t steps, Results& results) {
    defer_stop_signals();
    const int64_t first_step = walk.position().step;
    Progress progress(entry_.name, first_step, first_step + steps);
    bool loss_was_finite = true;
    int64_t done = 0;
    Stepper stepper(*instance_, entry_index_, feed_, walk, steps);
    for (; done < steps && !is_stopping_; ++done) {
      const int64_t examples = take_step(stepper, walk, results, training_ && done > 0);
      walk.advance();
      const int64_t step = walk.position().step;
      if (training_) record_.position = walk.position();
      if (arguments_.save_every && step % *arguments_.save_every == 0 && done + 1 < steps) save();

      const std::optional<double> loss = results.loss();
      if (training_ && loss && !std::isfinite(*loss) && std::exchange(loss_was_finite, false)) {
        progress.erase();
        note(fmt::format("the loss is {} at step {}", *loss, step));
      }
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
  int64_t take_step(Stepper& stepper, const Walk& walk, Results& results, bool has_progress) {
    const Batch batch = walk.batch();
    Team::News news;
    try {
      stepper.run(batch, results.pointers());
    } catch (const runtime::DataError& error) {
      news.failure =
          error.what() + feed_.locate(walk.batch_of(error.rank().value_or(team_.rank())), error.status());
    }
    news.wants_to_stop = stop_requested();
    news = team_.confer(news, results.combined());
    is_stopping_ = news.wants_to_stop;
    if (!news.failure.empty()) {
      if (has_progress && arguments_.save_state) {
        save();
        news.failure +=
            fmt::format("; the state after step {} is in '{}'", walk.position().step, *arguments_.save_state);
      }
      throw runtime::SharedFailure(news.failure);
    }
    results.start_step();
    int64_t examples = 0;
    for (int64_t rank = 0; rank < walk.busy_ranks(); ++rank) {
      team_.recall(rank, results.combined());
      results.add(walk.batch_of(rank));
      examples += walk.batch_of(rank).rows;
    }
    return examples;
  }

  void save() {
    if (arguments_.save_state) save_state(*arguments_.save_state, *instance_, record_, team_);
  }

  void write_results(const std::map<std::string, io::HostTensor>& outputs) const {
    if (arguments_.output) io::write_safetensors(*arguments_.output, outputs);
    if (arguments_.trace) {
      const std::string json = instance_->trace_json();
      write_file_atomically(*arguments_.trace, std::as_bytes(std::span(json)));
    }
    std::string text = scalar_lines(entry_, outputs);
    if (arguments_.profile) {
      const int64_t asked = arguments_.threads.value_or(team_.default_threads());
      text += profile_text(
          *plan_, instance_->trace_json(),
          static_cast<int>(std::min<int64_t>(asked > 0 ? asked : available_cores(), plan_->max_threads)));
    }
    if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
      user_error("cannot write to standard output: {}", std::generic_category().message(errno));
    }
  }

  const Arguments& arguments_;
  Team& team_;
  std::shared_ptr<const plan::Plan> plan_;
  size_t entry_index_;
  const plan::Entry& entry_;
  bool training_;
  Sources sources_;
  Batching batching_;
  Feed feed_;
  bool shuffled_;
  bool is_stopping_ = false;  ///< Some rank has had a signal.
  std::map<std::string, io::HostTensor> hyperparameters_;
  RunRecord record_;  ///< An entry that does not train passes the loaded position on unchanged.
  std::optional<runtime::Instance> instance_;
};

}  // namespace

void run(const Arguments& arguments) {
  auto plan = std::make_shared<const plan::Plan>(plan::load(arguments.plan));
  Team team(*plan, arguments);
  check_names(*plan, arguments);
  if (team.is_leader()) check_destinations(arguments);
  Run(arguments, std::move(plan), team).execute();
}

}  // namespace gradplan::run
