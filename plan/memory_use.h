#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "plan/plan.h"

/// How much memory a well-formed plan needs.
namespace gradplan::plan {

/// Tensor memory in bytes, by purpose.
struct MemoryUse {
  int64_t state = 0;
  int64_t inputs_and_outputs = 0;  ///< Of the variant that has the most.
  int64_t constants = 0;
  int64_t arena = 0;
  int64_t workspaces = 0;  ///< CPU: the scratch of all Plan::max_threads threads. CUDA: the next batch.
  // These two are in host memory, and no part of the total.
  int64_t host_state = 0;
  int64_t host_arena = 0;

  int64_t total() const { return state + inputs_and_outputs + constants + arena + workspaces; }
  /// Each of the five, with its name for people.
  std::array<std::pair<const char*, int64_t>, 5> parts() const;
};

MemoryUse memory_use(const Plan& plan);

/// Every byte of tensor memory that the plan needs: what a memory budget bounds.
int64_t peak_bytes(const Plan& plan);

/// The host memory that a CUDA plan keeps tensors in: what a host budget bounds.
int64_t host_bytes(const Plan& plan);

bool is_on_host(const Plan& plan, const Buffer& buffer);

/// One thread's scratch: the most that any kernel needs, aligned. Zero on CUDA.
int64_t scratch_bytes_per_thread(const Plan& plan);

}  // namespace gradplan::plan
