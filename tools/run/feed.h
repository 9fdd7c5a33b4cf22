#pragma once

#include <span>
#include <string>
#include <vector>

#include "support/pages.h"
#include "tools/run/batch_cursor.h"

namespace gradplan::run {

/// Turns rows of the user's files into a step's inputs.
class Feed {
 public:
  Feed(const plan::Entry& entry, const Sources& sources, const Batching& batching);

  /// One pointer for each input slot, valid until the next call. Rows that are already in the slot's form are
  /// used where they lie.
  std::span<const void* const> load(const Batch& batch);

  /// Tells this data and batch size from others, whatever the files' names, formats and dtypes. Of a very
  /// large file it samples evenly spaced rows.
  std::string fingerprint() const;

  /// " (row 70 of 'labels.npy')" for a check that failed on this batch, or "" if it cannot be traced to a
  /// row.
  std::string locate(const Batch& batch, const plan::Status& status) const;

 private:
  const std::byte* load_input(size_t input, const Batch& batch);

  const plan::Entry& entry_;
  const Sources& sources_;
  const Batching& batching_;
  std::vector<Pages> buffers_;
  std::vector<const void*> pointers_;
  std::vector<std::byte> row_major_;  ///< A stop on the way to a slot with another layout.
  std::optional<size_t> loaded_variant_;
};

}  // namespace gradplan::run
