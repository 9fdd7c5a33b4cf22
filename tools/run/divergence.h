#pragma once

#include <string>
#include <vector>

#include "runtime/instance.h"

namespace gradplan::run {

/// Tells when a run has met NaN or overflowed. Each function gives what is wrong, or nothing. Those that read
/// state must be called by every rank, since some of it may be sharded.
class Divergence {
 public:
  Divergence(runtime::Instance& instance, const plan::Entry& entry);

  /// Lets the state keep the infinities that it was loaded with, such as a mask's. No weight may be NaN.
  std::string admit_loaded_state();
  /// Finds a NaN or an infinity in a tensor that started with none.
  std::string check_state();
  /// For each step of training. A loss that is not finite passes only if the step may have left the state so.
  std::string check_loss(double loss);
  /// Whether the entry has a GradScaler, for which such losses are routine.
  bool skips_bad_steps() const { return skips_bad_steps_; }

 private:
  /// A bit for NaN, and one for an infinity of either sign.
  using Kinds = unsigned;

  Kinds kinds_in(size_t slot);
  /// Describes one of the kinds that the plan's first value lacks.
  std::string fault(size_t slot, Kinds kinds) const;

  runtime::Instance& instance_;
  const plan::Plan& plan_;
  std::vector<bool> is_written_;
  std::vector<Kinds> admitted_;
  bool skips_bad_steps_ = false;
  int64_t bad_losses_ = 0;  ///< In a row.
};

}  // namespace gradplan::run
