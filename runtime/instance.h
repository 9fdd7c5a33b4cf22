#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "plan/plan.h"
#include "runtime/io/host_tensor.h"

namespace gradplan::runtime {

class Communicator;
class Executor;
class PaddedCalls;
class Replicas;
class Trace;

/// A range check that failed. The call has changed no state, and the instance can go on.
class DataError : public UserError {
 public:
  /// `rank` is the replica whose data it is, if the call had several.
  DataError(const plan::Variant& variant, const plan::Status& status, std::optional<int64_t> rank = {});
  /// For a check of another replica's plan, which only that replica can describe.
  DataError(const plan::Status& status, int64_t rank);

  const plan::Status& status() const { return status_; }
  std::optional<int64_t> rank() const { return rank_; }

 private:
  plan::Status status_;
  std::optional<int64_t> rank_;
};

struct Options {
  uint64_t seed = 0;
  /// CPU: how many threads run a step, the caller included. Zero means the available cores. Never more than
  /// Plan::max_threads are used.
  int threads = 0;
  /// How many of the latest launches to keep the times of. Zero turns timing off.
  size_t traced_launches = 0;
  /// Memory to use in place, instead of allocating it: addresses on the plan's target that stay valid for the
  /// instance's life. State is laid out by its slot's strides and keeps its contents. The arena has
  /// Plan::arena_bytes and plan::alignment().
  std::map<std::string, void*> bound_state;
  void* bound_arena = nullptr;
  /// The way to the other replicas. Without one, only the variants that have no collective can run.
  std::shared_ptr<Communicator> communicator;
  /// For an embedded runner: its host makes sure that the replicas' calls exchange the same things, so their
  /// plans may differ.
  bool allows_other_plans = false;
  int device = 0;                 ///< CUDA: which GPU.
  bool is_deterministic = false;  ///< CUDA: no choice of a kernel or an algorithm may depend on timing.
};

/// A plan that is ready to run: its code, state, arena and constants, on its target. One thread at a time may
/// use an instance. Instances share only the plan and the process's worker threads.
class Instance {
 public:
  /// The plan must have no fault (plan::find_fault). State starts from its initial values, or else its
  /// initializers and the seed.
  /// Throws UserError if this machine cannot run the plan, or it has pauses.
  explicit Instance(std::shared_ptr<const plan::Plan> plan, const Options& options = {});
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance();

  const plan::Plan& plan() const { return *plan_; }

  /// State is row-major here, whatever its strides. An unknown name or another type is a UserError.
  io::HostTensor read_state(std::string_view name);
  void write_state(std::string_view name, const io::HostTensor& value);
  /// The same in small pieces, so that no second copy is held. If the source throws, the state is undefined.
  void read_state(std::string_view name, const ByteSink& sink);
  void write_state(std::string_view name, const io::ElementSource& source);

  /// Gives every replica the first one's value of these slots of Plan::state. All must call it, as they must
  /// to read state that is sharded.
  void share_state(std::span<const size_t> slots);

  /// Runs one step and waits for it, without allocating. The pointers are host memory, one for each of the
  /// variant's slots and laid out by its strides. If the variant has ranges, those are the slots
  /// that plan::at_sizes() gives. Throws DataError.
  void run(size_t entry, size_t variant, std::span<const void* const> inputs, std::span<void* const> outputs);

  /// CUDA only: run() in three parts. send() is done with the inputs when it returns, and start() runs the
  /// latest ones sent. So sending between start() and finish() uploads a batch during the step before it.
  void send(size_t entry, size_t variant, std::span<const void* const> inputs);
  void start();
  void finish(std::span<void* const> outputs);

  /// The launches that Options::traced_launches kept, in Chrome's trace event format.
  std::string trace_json() const;

 private:
  std::shared_ptr<const plan::Plan> plan_;
  std::unique_ptr<Trace> trace_;
  std::shared_ptr<Replicas> replicas_;
  std::unique_ptr<Executor> executor_;
  std::vector<std::unique_ptr<PaddedCalls>> padded_;  ///< For each entry. Null unless it has ranges.
  PaddedCalls* sent_ = nullptr;
  PaddedCalls* started_ = nullptr;
};

/// Positions in Plan::entries and Plan::state. An unknown name is a UserError that suggests a known one.
size_t find_entry(const plan::Plan& plan, std::string_view name);
size_t find_state(const plan::Plan& plan, std::string_view name);

}  // namespace gradplan::runtime
