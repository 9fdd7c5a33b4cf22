#include "codegen/kernel/reorder.h"

#include <algorithm>

namespace gradplan::codegen {

bool can_pass(const Stage& stage, std::span<const Stage> others) {
  const std::vector<Access> own = accesses(stage);
  const auto clashes = [&](const Access& theirs) {
    return std::ranges::any_of(own, [&](const Access& access) {
      return access.buffer == theirs.buffer && (access.writes || theirs.writes);
    });
  };
  return std::ranges::none_of(others, [&](const Stage& other) {
    return other.is<LoopMark, PauseMark, plan::Collective, plan::Copy>() ||
           std::ranges::any_of(accesses(other), clashes);
  });
}

}  // namespace gradplan::codegen
