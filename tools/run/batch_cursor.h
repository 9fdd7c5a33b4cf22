#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tools/run/batching.h"

namespace gradplan::run {

/// How far a run has come.
struct Position {
  int64_t step = 0;   ///< Steps done.
  int64_t epoch = 0;  ///< Whole passes done.
  int64_t row = 0;    ///< Examples done in the present pass.
};

/// The examples of one step.
struct Batch {
  size_t variant = 0;
  int64_t first = 0;  ///< Its place in the pass.
  int64_t rows = 0;
  const int64_t* shuffled = nullptr;  ///< Each example's row in the files; null in file order.

  int64_t file_row(int64_t example) const {
    return shuffled != nullptr ? shuffled[example] : first + example;
  }
};

/// Goes through the data, pass after pass. A pass's order depends on the seed and its number alone, so a
/// cursor can resume from any position.
class BatchCursor {
 public:
  /// Without a seed the order is the files'. `start.row` is the first row of a step.
  BatchCursor(const Batching& batching, const Position& start, std::optional<uint64_t> shuffle_seed,
              int64_t own_rank);

  const Position& position() const { return position_; }
  /// The steps that finish so many passes, the present one included.
  int64_t steps_to_finish(int64_t passes) const;

  /// How many ranks have a batch in this step. The others repeat the last batch, and their results are
  /// dropped.
  int64_t busy_ranks() const;
  /// Valid until advance().
  Batch batch_of(int64_t rank) const;
  Batch batch() const { return batch_of(own_rank_); }
  void advance();

 private:
  void shuffle();

  const Batching& batching_;
  Position position_;
  std::optional<uint64_t> shuffle_seed_;
  int64_t own_rank_;
  std::vector<int64_t> order_;
};

}  // namespace gradplan::run
