#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "plan/plan.h"

/// What a well-formed plan costs, and what `gradplan inspect` prints about it.
namespace gradplan::plan {

/// Tensor memory in bytes, by purpose.
struct MemoryUse {
  int64_t state = 0;
  int64_t inputs_and_outputs = 0;  ///< Of the variant that has the most.
  int64_t constants = 0;
  int64_t arena = 0;
  int64_t workspaces = 0;  ///< CPU: the scratch of all Plan::max_threads threads. CUDA: the next batch.

  int64_t total() const { return state + inputs_and_outputs + constants + arena + workspaces; }
  /// Each of the five, with its name for people.
  std::array<std::pair<const char*, int64_t>, 5> parts() const;
};

MemoryUse memory_use(const Plan& plan);

/// Every byte of tensor memory that the plan needs: what a memory budget bounds.
int64_t peak_bytes(const Plan& plan);

/// One thread's scratch: the most that any kernel needs, aligned. Zero on CUDA.
int64_t scratch_bytes_per_thread(const Plan& plan);

/// Whether a call writes a parameter.
bool trains(const Plan& plan, const Entry& entry);

/// "train batch=64"
std::string title_of(const Entry& entry, const Variant& variant);

/// Both end in a newline. docs/compiling.md lists the JSON's keys.
std::string report_json(const Plan& plan);
std::string report_text(const Plan& plan);

}  // namespace gradplan::plan
