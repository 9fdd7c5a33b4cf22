#include "tools/run/batch_cursor.h"

#include <algorithm>
#include <numeric>

#include "support/random.h"

namespace gradplan::run {

BatchCursor::BatchCursor(const Batching& batching, const Position& start,
                         std::optional<uint64_t> shuffle_seed, int64_t own_rank)
    : batching_(batching), position_(start), shuffle_seed_(shuffle_seed), own_rank_(own_rank) {
  shuffle();
}

int64_t BatchCursor::steps_to_finish(int64_t passes) const {
  constexpr int64_t kMaxSteps = int64_t{1} << 61;
  const int64_t per_pass = ceil_div(batching_.served_rows(), batching_.step_rows());
  user_check(passes <= kMaxSteps / per_pass, "{} epochs are more steps than can be counted", passes);
  return passes == 0 ? 0 : passes * per_pass - position_.row / batching_.step_rows();
}

int64_t BatchCursor::busy_ranks() const {
  const int64_t batches_left = ceil_div(batching_.served_rows() - position_.row, batching_.batch);
  return std::clamp(batches_left, batching_.in_lockstep, batching_.ranks);
}

Batch BatchCursor::batch_of(int64_t rank) const {
  if (!batching_.is_data_set()) return {batching_.variants.at(batching_.batch), 0, batching_.batch};
  const int64_t share = std::min(batching_.batch, (batching_.rows - position_.row) / batching_.in_lockstep);
  const int64_t first = position_.row + std::min(rank, busy_ranks() - 1) * share;
  const int64_t rows = std::min(share, batching_.rows - first);
  return {batching_.variants.at(rows), first, rows, shuffle_seed_ ? &order_[first] : nullptr};
}

void BatchCursor::advance() {
  ++position_.step;
  position_.row += batching_.step_rows();
  if (position_.row < batching_.served_rows()) return;
  ++position_.epoch;
  position_.row = 0;
  shuffle();
}

// Not std::shuffle, whose result differs between standard libraries.
void BatchCursor::shuffle() {
  if (!shuffle_seed_) return;
  Random random(*shuffle_seed_, fmt::format("order of epoch {}", position_.epoch));
  order_.resize(batching_.rows);
  std::iota(order_.begin(), order_.end(), 0);
  for (size_t left = order_.size(); left > 1; --left) std::swap(order_[left - 1], order_[random.below(left)]);
}

}  // namespace gradplan::run
