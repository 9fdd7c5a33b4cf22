#pragma once

#include <span>
#include <vector>

#include "plan/plan.h"

namespace gradplan::runtime {

/// How far apart the statuses lie: first the one at the commit point, and then one for each pause.
constexpr int64_t kStatusStride = plan::kMaxAlignment;

/// The most statuses that a variant has.
int64_t count_statuses(const plan::Plan& plan);

/// Where an instance's lasting memory lies, on its target.
struct Addresses {
  std::vector<std::byte*> state;
  std::byte* constants = nullptr;
  std::byte* arena = nullptr;
  std::byte* statuses = nullptr;
  std::byte* host_arena = nullptr;
};

/// The address of every argument of every launch of a variant, worked out once.
class ArgumentTable {
 public:
  ArgumentTable(const plan::Variant& variant, const Addresses& addresses);

  /// Fills in the arguments that are inputs and outputs.
  void bind(std::span<const void* const> inputs, std::span<void* const> outputs);

  std::span<void*> of_launch(size_t launch) {
    return {addresses_.data() + starts_[launch], addresses_.data() + starts_[launch + 1]};
  }

 private:
  struct SlotUse {
    size_t argument;
    size_t slot;
  };

  std::vector<void*> addresses_;
  std::vector<size_t> starts_{0};
  std::vector<SlotUse> input_uses_;
  std::vector<SlotUse> output_uses_;
};

}  // namespace gradplan::runtime
