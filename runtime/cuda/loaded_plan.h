#pragma once

#include <map>

#include "plan/pauses.h"
#include "runtime/cuda/launches.h"
#include "runtime/cuda/replay.h"
#include "runtime/cuda/timer.h"
#include "runtime/instance.h"

namespace gradplan::runtime::cuda {

/// Where the memory lies that a LoadedPlan does not own.
struct Binding {
  std::byte* arena = nullptr;
  std::vector<std::byte*> state;
  std::vector<void*> inputs;
  std::vector<void*> outputs;
};

/// A plan loaded on a GPU. It queues steps, and leaves it to its owner to fill and empty their slots.
///
/// The first step after bind() is queued launch by launch. That loads whatever the libraries load late, and
/// spares memory that moves before every step the cost of a graph. Later steps replay a graph, or one for
/// each stretch between pauses.
class LoadedPlan {
 public:
  /// Throws UserError unless the GPU can run the plan, with `owners_bytes` to spare. `trace` may be null.
  LoadedPlan(const plan::Plan& plan, const Options& options, int64_t owners_bytes, Trace* trace);
  LoadedPlan(const LoadedPlan&) = delete;
  LoadedPlan& operator=(const LoadedPlan&) = delete;
  ~LoadedPlan();

  /// The functions below need a Device::Scope of this device.
  Device& device() { return device_; }
  /// A stream for the owner's use.
  CUstream stream() const { return stream_; }

  const Tuner& tuner() const { return code_.tuner; }
  /// Chooses the ways of the variant's tuned launches, unless that is done. It first waits for the stream,
  /// whose work may use `free_memory`. queue() calls it with the arena.
  void tune(const plan::Variant& variant, std::span<std::byte> free_memory, CUstream stream);

  void bind(const plan::Variant& variant, const Binding& binding);
  /// The step follows the stream's earlier work, and its later work follows the step. Steps must not overlap,
  /// and the one before must have been through wait_for_commit().
  /// `at_pause` gets the number of each pause that the leg reaches, and may queue work there.
  void queue(const plan::Variant& variant, CUstream stream, plan::Leg leg = {},
             const std::function<void(int64_t)>& at_pause = {});
  /// Where the status of a pause lies on the device.
  const std::byte* status_of(int64_t pause) const { return statuses_ + pause * kStatusStride; }
  /// Waits until the latest step's status is known, which for a variant with no checks is at once.
  plan::Status wait_for_commit(const plan::Variant& variant);
  /// Blocks the host. Wait for a step only through this, which notices a dead rank.
  void wait(CUevent event);
  /// The same for destructors.
  void drain(CUevent event) noexcept;

 private:
  /// What is kept for one stretch between pauses.
  struct Part {
    std::shared_ptr<std::optional<Replay>> replay;  ///< Nccl empties it once the replicas have lost contact.
    bool has_run = false;
    bool has_collectives = false;
  };

  struct Program {
    std::optional<Launches> launches;
    std::vector<Part> parts;
    std::byte* arena = nullptr;
    bool is_tuned = false;
  };

  Work work_of(const Launches& launches, CUevent_record_flags commit_flags);
  void share_ways();
  void join_replicas(std::span<Part> parts);
  void queue_stretch(const plan::Variant& variant, Program& program, int64_t stretch, CUstream stream);

  const plan::Plan& plan_;
  std::shared_ptr<Communicator> communicator_;
  int ordinal_;
  Device device_;
  std::optional<Device::Scope> scope_;  ///< Held while the members below are built or destroyed.
  Code code_;
  Streams streams_;
  CUstream stream_;
  CUstream capturing_stream_;
  std::byte* constants_;
  std::byte* statuses_;
  std::byte* host_arena_;
  plan::Status* reported_;  ///< Pinned.
  CUevent committed_;
  std::optional<Timer> timer_;
  std::map<const plan::Variant*, Program> programs_;
};

}  // namespace gradplan::runtime::cuda
