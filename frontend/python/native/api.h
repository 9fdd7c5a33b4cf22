#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/outcome.h"
#include "support/compile_monitor.h"

struct gp_replicas;

/// The private C interface that gradplan/_native.py loads with ctypes. The two ship together, so it may
/// change freely. No exception crosses it.
namespace gradplan::python {

struct SharedPlan;
struct SharedCommunicator;
struct Runner;

/// One call of a runner: an EmbeddedRunner::Call, and whether it was made. _native.py mirrors it.
struct RunnerCall {
  std::byte* block;
  void* const* tensors;
  void* stream;
  int32_t threads;
  /// Set when a run has come to its end. Python raises a pending KeyboardInterrupt before the caller can look
  /// at the outcome.
  bool is_done;
  int32_t from_pause;
  int32_t to_pause;
};

using runtime::Outcome;

extern "C" {

/// This alone never changes, so that the package can refuse another release's library.
const char* gradplan_version();

/// The calling thread's latest text: the result of a function that gives one, or why a function failed.
const char* gradplan_text();

/// Gives the text of the operators that a trace may hold, one on each line.
Outcome gradplan_operators();
/// Gives the text "IDENTITY CORES". The identity differs between any two compilers.
Outcome gradplan_describe_host();
/// Gives the text of driver::describe_options(). The functions below take options as JSON.
Outcome gradplan_describe_options();
/// Gives the text "TARGET ARCH" of a plan with these options.
Outcome gradplan_resolve_target(const char* options);
Outcome gradplan_parse_bytes(const char* size, int64_t* out_bytes);
Outcome gradplan_hash_memory(const std::byte* start, int64_t bytes, int64_t* out_hash);

/// Any thread may use a monitor while another compiles with it.
Outcome gradplan_monitor_create(CompileMonitor** out_monitor);
/// These two give the texts of CompileMonitor.
Outcome gradplan_monitor_doing(const CompileMonitor* monitor);
Outcome gradplan_monitor_timings(const CompileMonitor* monitor);
Outcome gradplan_monitor_cancel(CompileMonitor* monitor);
void gradplan_monitor_free(CompileMonitor* monitor);

/// A user's error unless the trace's entries could be the samples of one.
Outcome gradplan_compare_samples(const char* trace);
/// See sizes.h.
Outcome gradplan_fit_series(const char* request);
/// The trace repeats each entry that has `sizes`, once for each sample. Outcome::budget_error sets
/// `out_minimum_bytes`.
Outcome gradplan_compile(const char* trace, const char* sizes, const char* options, CompileMonitor* monitor,
                         SharedPlan** out_plan, int64_t* out_minimum_bytes);
Outcome gradplan_plan_load(const char* path, SharedPlan** out_plan);
/// `values` is null, or has a pointer for each state slot: to its row-major first value, or null.
/// `aliases` is null, or has a text for each state slot: its other names, one on each line.
/// A plan that is only cached gets no cubin, since the driver caches what it compiles.
Outcome gradplan_plan_save(const SharedPlan* plan, const char* path, const std::byte* const* values,
                           const char* const* aliases, bool is_cached);
/// A copy, after runtime::pin_ways().
Outcome gradplan_plan_pin(const SharedPlan* plan, int32_t device, bool is_deterministic,
                          SharedPlan** out_plan);
/// Gives the text of `gradplan inspect --json`.
Outcome gradplan_plan_report(const SharedPlan* plan);
void gradplan_plan_free(SharedPlan* plan);

/// The table's functions must stay valid for as long as a runner that was given it runs.
Outcome gradplan_communicator_create(const gp_replicas* table, SharedCommunicator** out_communicator);
void gradplan_communicator_free(SharedCommunicator* communicator);

/// A runtime::EmbeddedRunner that keeps its plan alive. `communicator` may be null. Only a CUDA plan uses
/// `device`, `is_deterministic`, and `placements`, which has a runtime::Placement for each of a call's
/// tensors.
Outcome gradplan_runner_create(const SharedPlan* plan, const SharedCommunicator* communicator,
                               bool allows_other_plans, int32_t device, bool is_deterministic,
                               const uint8_t* placements, Runner** out_runner, int64_t* out_block_bytes);
Outcome gradplan_runner_run(Runner* runner, RunnerCall* call);
/// Gives the text of EmbeddedRunner::tuning().
Outcome gradplan_runner_tuning(const Runner* runner);
void gradplan_runner_free(Runner* runner);

/// `out_block` is what gradplan_arena_free takes.
Outcome gradplan_arena_allocate(int64_t bytes, void** out_block, void** out_address);
void gradplan_arena_free(void* block);

/// The same for host memory that the GPU numbered `device` copies to and from.
Outcome gradplan_pinned_allocate(int32_t device, int64_t bytes, void** out_block, void** out_address);
void gradplan_pinned_free(void* block);
}

}  // namespace gradplan::python
