#pragma once

#include "runtime/instance.h"

namespace gradplan::runtime {

/// Where a tensor of a CUDA plan's call lies. State that the plan keeps on the host is always used in place,
/// and must come from allocate_pinned().
enum class Placement : uint8_t {
  device,       ///< State is used in place. Inputs and outputs are copied on the device.
  host,         ///< If the step writes it, the call waits for the whole step, or for its pause.
  host_one_way  ///< On the host, and what the step writes to it is dropped.
};

/// Runs a plan's first entry within a program that owns the tensors, such as PyTorch. Each call says where
/// they are, so they may move between calls. One thread at a time may use a runner.
class EmbeddedRunner {
 public:
  struct Call {
    /// It has block_bytes() and plan::alignment(), and holds nothing between runs. On CUDA it may be null,
    /// and the runner then allocates one.
    std::byte* block = nullptr;
    /// The address of each state slot, input and output. State that the plan writes overlaps nothing else.
    /// One that arrives after a pause may be anything until a call goes past that pause. From then on, its
    /// address and contents must last until the run ends.
    std::span<void* const> tensors;
    void* stream = nullptr;  ///< CUDA: the CUstream to queue the step on.
    int threads = 0;         ///< CPU: as Options::threads.
    int from_pause = 0;      ///< Where the latest run, in the same block, has stopped. 0 starts a new run.
    int to_pause = 0;        ///< Where to stop. 0 runs to the end.
  };

  EmbeddedRunner() = default;
  EmbeddedRunner(const EmbeddedRunner&) = delete;
  EmbeddedRunner& operator=(const EmbeddedRunner&) = delete;
  virtual ~EmbeddedRunner() = default;

  /// What a call needs on the target besides its tensors: the arena, and on CUDA the fixed slots.
  virtual int64_t block_bytes() const = 0;

  /// Returns when the step has ended, or on CUDA has passed its commit point; or when it has reached
  /// `to_pause`, and the outputs of the pauses so far are written. Throws DataError, at a pause for the
  /// checks before it. The run is then stopped there all the same, and can go on to fail with the other
  /// replicas.
  virtual void run(const Call& call) = 0;

  /// A JSON list of the ways that its tuned launches take.
  virtual std::string tuning() const { return "[]"; }
};

/// The plan must outlive its runner. Both throw UserError if this machine cannot run the plan.
std::unique_ptr<EmbeddedRunner> make_cpu_runner(const plan::Plan& plan, const Options& options);
/// There is a placement for each of a call's tensors.
std::unique_ptr<EmbeddedRunner> make_cuda_runner(const plan::Plan& plan, const Options& options,
                                                 std::span<const Placement> placements);

/// Host memory that the GPU with this number can copy to and from while it computes.
std::shared_ptr<std::byte> allocate_pinned(int device, int64_t bytes);

}  // namespace gradplan::runtime
