#include "frontend/python/native/api.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "driver/driver.h"
#include "driver/identity.h"
#include "driver/options.h"
#include "driver/release_memory.h"
#include "driver/targets.h"
#include "frontend/aten/trace.h"
#include "frontend/python/native/sizes.h"
#include "plan/plan_file.h"
#include "plan/report/report.h"
#include "runtime/cpu/cores.h"
#include "runtime/embedded_runner.h"
#include "runtime/pins.h"
#include "runtime/replicas/callbacks.h"
#include "support/budget_error.h"
#include "support/hash.h"
#include "support/pages.h"
#include "support/units.h"

namespace gradplan::python {

struct SharedPlan {
  std::shared_ptr<const plan::Plan> plan;
};

struct SharedCommunicator {
  std::shared_ptr<runtime::Communicator> communicator;
};

struct Runner {
  /// A forked process, such as a data loader's, must not touch its parent's GPU.
  bool is_usable() const { return plan->target == plan::Target::cpu || process == getpid(); }

  std::shared_ptr<const plan::Plan> plan;
  std::unique_ptr<runtime::EmbeddedRunner> embedded;
  pid_t process = getpid();
};

namespace {

struct Pinned {
  std::shared_ptr<std::byte> memory;
  pid_t process = getpid();  ///< As for a Runner.
};

thread_local std::string text;

Outcome guarded(const auto& body) noexcept { return runtime::outcome_of(body, text); }

ir::Module read_trace(std::string_view trace) {
  const Activity activity("frontend");
  return aten::read_trace(trace);
}

SharedPlan* share(plan::Plan plan) {
  return new SharedPlan{std::make_shared<const plan::Plan>(std::move(plan))};
}

size_t count_tensors(const plan::Plan& plan) {
  const plan::Variant& variant = plan.entries[0].variants[0];
  return plan.state.size() + variant.inputs.size() + variant.outputs.size();
}

/// Hyperparameters are listed with their values, and optimizer state that is still zero need not fill the
/// file.
void start_from(plan::StateSlot& slot, const std::byte* value) {
  StateVariable& variable = slot.variable;
  const std::span bytes(value, variable.whole_type().bytes());
  if (variable.role == StateRole::hyperparameter) {
    variable.initializer = {.a = io::HostTensor{variable.type, {bytes.begin(), bytes.end()}}.value(0)};
  } else if (variable.role != StateRole::optimizer || variable.initializer != Initializer{} ||
             std::ranges::any_of(bytes, [](std::byte byte) { return byte != std::byte{0}; })) {
    slot.initial = {bytes};
  }
}

}  // namespace

const char* gradplan_version() { return GRADPLAN_VERSION; }

const char* gradplan_text() { return text.c_str(); }

Outcome gradplan_operators() {
  return guarded([] { text = fmt::format("{}", fmt::join(aten::operator_names(), "\n")); });
}

Outcome gradplan_describe_host() {
  return guarded([] { text = fmt::format("{} {}", driver::compiler_identity(), available_cores()); });
}

Outcome gradplan_describe_options() {
  return guarded([] { text = driver::describe_options(); });
}

Outcome gradplan_resolve_target(const char* options) {
  return guarded([&] {
    const CompileOptions parsed = driver::parse_options(options);
    text = fmt::format("{} {}", driver::target_name(parsed), driver::make_target(parsed)->empty_plan().arch);
  });
}

Outcome gradplan_parse_bytes(const char* size, int64_t* out_bytes) {
  return guarded([&] {
    const std::optional<int64_t> bytes = parse_bytes(size);
    if (!bytes) user_error("'{}' is not a size such as 512MiB or 2GB", size);
    *out_bytes = *bytes;
  });
}

Outcome gradplan_hash_memory(const std::byte* start, int64_t bytes, int64_t* out_hash) {
  return guarded([&] { *out_hash = static_cast<int64_t>(hash_bytes({start, static_cast<size_t>(bytes)})); });
}

Outcome gradplan_monitor_create(CompileMonitor** out_monitor) {
  return guarded([&] { *out_monitor = new CompileMonitor(); });
}

Outcome gradplan_monitor_doing(const CompileMonitor* monitor) {
  return guarded([&] { text = monitor->doing(); });
}

Outcome gradplan_monitor_timings(const CompileMonitor* monitor) {
  return guarded([&] { text = monitor->timings(); });
}

Outcome gradplan_monitor_cancel(CompileMonitor* monitor) {
  return guarded([&] { monitor->cancel(); });
}

void gradplan_monitor_free(CompileMonitor* monitor) { delete monitor; }

Outcome gradplan_compare_samples(const char* trace) {
  return guarded([&] { passes::compare_samples(read_trace(trace), driver::Compiler({}).settings()); });
}

Outcome gradplan_fit_series(const char* request) {
  return guarded([&] { text = fit_series(request); });
}

Outcome gradplan_compile(const char* trace, const char* sizes, const char* options, CompileMonitor* monitor,
                         SharedPlan** out_plan, int64_t* out_minimum_bytes) {
  return guarded([&] {
    const CompileMonitor::Attachment attachment(*monitor);
    try {
      const driver::Compiler compiler(driver::parse_options(options), driver::user_cache());
      driver::RangedModule ranged(read_trace(trace), parse_sizes(sizes), compiler.settings());
      plan::Plan plan = compiler.compile(std::move(ranged.module));
      ranged.declare_ranges(plan);
      *out_plan = share(std::move(plan));
      driver::release_compiler_memory();
    } catch (const BudgetError& error) {
      *out_minimum_bytes = error.minimum_bytes();
      throw;
    }
  });
}

Outcome gradplan_plan_load(const char* path, SharedPlan** out_plan) {
  return guarded([&] { *out_plan = share(plan::load(path)); });
}

Outcome gradplan_plan_save(const SharedPlan* plan, const char* path, const std::byte* const* values,
                           const char* const* aliases, bool is_cached) {
  return guarded([&] {
    plan::Plan saved = *plan->plan;
    for (size_t slot = 0; values != nullptr && slot < saved.state.size(); ++slot) {
      if (values[slot] != nullptr) start_from(saved.state[slot], values[slot]);
    }
    for (size_t slot = 0; aliases != nullptr && slot < saved.state.size(); ++slot) {
      std::istringstream lines(aliases[slot]);
      for (std::string name; std::getline(lines, name);) saved.state[slot].aliases.push_back(name);
    }
    if (!is_cached) driver::prepare_to_save(saved);
    plan::save(saved, path);
  });
}

Outcome gradplan_plan_pin(const SharedPlan* plan, int32_t device, bool is_deterministic,
                          SharedPlan** out_plan) {
  return guarded([&] {
    plan::Plan pinned = *plan->plan;
    runtime::pin_ways(pinned, {.device = device, .is_deterministic = is_deterministic});
    *out_plan = share(std::move(pinned));
  });
}

Outcome gradplan_plan_report(const SharedPlan* plan) {
  return guarded([&] { text = plan::report_json(*plan->plan); });
}

void gradplan_plan_free(SharedPlan* plan) { delete plan; }

Outcome gradplan_communicator_create(const gp_replicas* table, SharedCommunicator** out_communicator) {
  return guarded([&] { *out_communicator = new SharedCommunicator{runtime::make_communicator(*table)}; });
}

void gradplan_communicator_free(SharedCommunicator* communicator) { delete communicator; }

Outcome gradplan_runner_create(const SharedPlan* plan, const SharedCommunicator* communicator,
                               bool allows_other_plans, int32_t device, bool is_deterministic,
                               const uint8_t* placements, Runner** out_runner, int64_t* out_block_bytes) {
  return guarded([&] {
    const runtime::Options options{
        .communicator = communicator != nullptr ? communicator->communicator : nullptr,
        .allows_other_plans = allows_other_plans,
        .device = device,
        .is_deterministic = is_deterministic};
    Runner runner{plan->plan};
    if (runner.plan->target == plan::Target::cpu) {
      runner.embedded = runtime::make_cpu_runner(*runner.plan, options);
    } else {
      std::vector<runtime::Placement> listed;
      for (const uint8_t placement : std::span(placements, count_tensors(*runner.plan)))
        listed.push_back(runtime::Placement{placement});
      runner.embedded = runtime::make_cuda_runner(*runner.plan, options, listed);
    }
    *out_block_bytes = runner.embedded->block_bytes();
    *out_runner = new Runner(std::move(runner));
  });
}

Outcome gradplan_runner_run(Runner* runner, RunnerCall* call) {
  return guarded([&] {
    user_check(runner->is_usable(), "a step for cuda cannot be called in a forked process");
    const std::span tensors(call->tensors, count_tensors(*runner->plan));
    runner->embedded->run(
        {call->block, tensors, call->stream, call->threads, call->from_pause, call->to_pause});
    if (call->to_pause == 0) call->is_done = true;
  });
}

Outcome gradplan_runner_tuning(const Runner* runner) {
  return guarded([&] { text = runner->embedded->tuning(); });
}

void gradplan_runner_free(Runner* runner) {
  if (runner->is_usable()) delete runner;
}

Outcome gradplan_arena_allocate(int64_t bytes, void** out_block, void** out_address) {
  return guarded([&] {
    auto* pages = new Pages(bytes);
    *out_block = pages;
    *out_address = pages->data();
  });
}

void gradplan_arena_free(void* block) { delete static_cast<Pages*>(block); }

Outcome gradplan_pinned_allocate(int32_t device, int64_t bytes, void** out_block, void** out_address) {
  return guarded([&] {
    auto* block = new Pinned{runtime::allocate_pinned(device, bytes)};
    *out_block = block;
    *out_address = block->memory.get();
  });
}

void gradplan_pinned_free(void* block) {
  if (const auto* pinned = static_cast<Pinned*>(block); pinned->process == getpid()) delete pinned;
}

}  // namespace gradplan::python
