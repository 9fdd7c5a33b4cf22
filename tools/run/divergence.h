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
  /// For each step of training.
  std::string check_loss(double loss);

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
  int64_t max_bad_losses_ = 0;
  int64_t bad_losses_ = 0;  ///< In a row.
};

}  // namespace gradplan::run
