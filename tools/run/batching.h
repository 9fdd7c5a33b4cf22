#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "tools/run/inputs.h"

namespace gradplan::run {

/// How an entry's inputs divide into batches, and which variants run them.
struct Batching {
  int64_t rows = 1;   ///< Examples in the files.
  int64_t batch = 1;  ///< Examples in a full batch. Equal to `rows` unless the files are a data set.
  /// The variant for a batch of each size that has one. `batch` always does.
  std::map<int64_t, size_t> variants;
  /// For each input: whether batches take rows of it. Otherwise every step gets all of it.
  std::vector<bool> per_example;
  int64_t ranks = 1;  ///< So many consecutive batches make one step.
  /// How many of a step's batches must have one size: all of them if the entry has collectives.
  int64_t in_lockstep = 1;

  bool is_data_set() const { return rows != batch; }
  int64_t step_rows() const { return batch * ranks; }
  int64_t leftover_rows() const { return is_data_set() ? rows % (batch * in_lockstep) : 0; }
  bool serves_every_row() const {
    return leftover_rows() == 0 ||
           (leftover_rows() % in_lockstep == 0 && variants.contains(leftover_rows() / in_lockstep));
  }
  /// The rows of a pass that have a variant to run them.
  int64_t served_rows() const { return serves_every_row() ? rows : rows - leftover_rows(); }
};

/// Files that fit a variant exactly are one batch. Otherwise examples run along the first axis, and the first
/// variant that fits the other axes sets the batch size. Past the first, axes of size 1 need not match.
/// Throws UserError if no variant fits, or the files disagree on the number of examples.
Batching plan_batches(const plan::Entry& entry, const Sources& sources, int64_t ranks);

/// "compile with --size batch=64,16": what would serve the leftover rows too.
std::string way_to_serve_leftover(const plan::Entry& entry, const Batching& batching);

}  // namespace gradplan::run
