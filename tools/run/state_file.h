#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "runtime/instance.h"
#include "runtime/io/tensor_file.h"
#include "tools/run/team.h"
#include "tools/run/walk.h"

/// The state file, which docs/running.md describes: safetensors, with the run's record in the metadata.
namespace gradplan::run {

/// What a position's row counts through. It means nothing for any other.
struct DataIdentity {
  std::string entry;
  std::string fingerprint;
  std::string order;

  bool operator==(const DataIdentity&) const = default;
};

/// What resuming needs besides the tensors.
struct RunRecord {
  Position position;
  uint64_t seed = 0;
  DataIdentity data;
  std::map<std::string, std::string> hyperparameters;  ///< What they were, as text. They are not restored.
};

/// A fresh record for a file that we did not write. Throws UserError for a damaged one or a newer format.
RunRecord read_record(const io::TensorFile& file);

/// Optimizer state and counters that the file lacks keep their values. So do parameters and buffers if
/// `partial`; otherwise a missing one is a UserError.
void load_state(const io::TensorFile& file, bool partial, runtime::Instance& instance);

/// Writes atomically. Every rank must call it, to hand the leader its part of sharded state.
void save_state(const std::string& path, runtime::Instance& instance, const RunRecord& record,
                const Team& team);

}  // namespace gradplan::run
