#pragma once

#include "runtime/cuda/tuning/ways.h"
#include "runtime/io/host_tensor.h"

namespace gradplan::runtime::cuda {

/// What trials may use.
struct Bench {
  const Device& device;
  CUstream stream = nullptr;
  CUevent start = nullptr;
  CUevent end = nullptr;
  std::byte* constants = nullptr;
  std::span<std::byte> free_memory;  ///< On the device. What does not fit there is allocated for one trial.
};

/// Runs the ways of one launch on samples, in memory that holds nothing of a step's.
class Trial {
 public:
  Trial(const Bench& bench, const TunedLaunch& tuned);

  /// The others need this.
  bool has_memory() const { return !addresses_.empty(); }
  /// The first way that it is given sets the results. Says what is wrong with a way, or gives "".
  std::string check(const Algorithm& way);
  /// In microseconds, as a part of a graph. Gives nothing if the way cannot be in one.
  std::optional<double> time(const Algorithm& way, bool is_timed) const;

 private:
  std::byte* place_for(int64_t bytes);
  void fill(int64_t argument) const;
  io::HostTensor read(int64_t argument) const;
  /// A result may be sums of a larger one, and be nothing but their rounding, as the residual of a mean is.
  double size_of_terms(int64_t result) const;

  const Bench& bench_;
  const Device& device_;
  TunedLaunch tuned_;
  std::span<std::byte> free_memory_;
  std::vector<std::shared_ptr<void>> allocations_;
  std::vector<void*> addresses_;
  std::map<int64_t, io::HostTensor> samples_;   ///< By argument, for all that a way reads or gives.
  std::map<int64_t, io::HostTensor> expected_;  ///< By argument.
};

}  // namespace gradplan::runtime::cuda
