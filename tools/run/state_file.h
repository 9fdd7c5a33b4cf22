#pragma once

#include <string>

#include "runtime/instance.h"
#include "runtime/io/tensor_file.h"
#include "tools/run/replica_group.h"
#include "tools/run/run_record.h"

/// The state file, which docs/running.md describes: safetensors, with the run's record in the metadata.
namespace gradplan::run {

/// Optimizer state and counters that the file lacks keep their values. So do parameters and buffers if
/// `partial`; otherwise a missing one is a UserError.
void load_state(const io::TensorFile& file, bool partial, runtime::Instance& instance);

/// Writes atomically, and passes on whatever else the `loaded` file holds. Every rank must call it, to hand
/// the leader its part of sharded state.
void save_state(const std::string& path, runtime::Instance& instance, const RunRecord& record,
                const io::TensorFile& loaded, const ReplicaGroup& replicas);

}  // namespace gradplan::run
