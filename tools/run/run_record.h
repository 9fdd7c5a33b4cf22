#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "runtime/io/tensor_file.h"
#include "tools/run/batch_cursor.h"

/// What a state file's metadata says of its run. docs/running.md lists the keys.
namespace gradplan::run {

/// The data and the order in which a Position counts its rows. A position cannot resume on other data.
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
  std::map<std::string, std::string> hyperparameters;  ///< What training used, as text.
  std::map<std::string, std::string> settings;         ///< Those that `--set` chose, in any run so far.
};

/// Takes the record out of the file's metadata, and leaves what others wrote there. It is a fresh one for a
/// file that we did not write. Throws UserError for a damaged one or a newer format.
RunRecord take_record(io::TensorFile& file);

/// The record, with others' metadata. A key of theirs that would pass for ours gets a prefix.
io::Metadata metadata_for(const RunRecord& record, const io::Metadata& others);

}  // namespace gradplan::run
