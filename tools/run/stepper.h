#pragma once

#include "runtime/instance.h"
#include "tools/run/feed.h"

namespace gradplan::run {

/// Runs a cursor's batches, one after another. On a GPU, each is read and uploaded during the step before it.
class Stepper {
 public:
  Stepper(runtime::Instance& instance, size_t entry, Feed& feed, const BatchCursor& cursor, int64_t steps);

  /// The batch is the cursor's next. Throws DataError.
  void run(const Batch& batch, std::span<void* const> outputs);

 private:
  /// A variant with ranges runs all of those that fit_to_files() has made of it.
  size_t variant_of(const Batch& batch) const;
  void send(const Batch& batch);
  bool send_next();

  runtime::Instance& instance_;
  size_t entry_;
  Feed& feed_;
  int64_t steps_left_;
  std::optional<BatchCursor> ahead_;  ///< On a GPU only.
  bool is_sent_ = false;
};

}  // namespace gradplan::run
