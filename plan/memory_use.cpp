#include "plan/memory_use.h"

#include <algorithm>

#include "support/strides.h"

namespace gradplan::plan {
namespace {

int64_t total_bytes(const std::vector<Slot>& slots) {
  int64_t bytes = 0;
  for (const Slot& slot : slots) bytes += spanned_bytes(slot.type, slot.strides);
  return bytes;
}

}  // namespace

int64_t scratch_bytes_per_thread(const Plan& plan) {
  if (plan.target != Target::cpu) return 0;
  int64_t bytes = 0;
  for (const Kernel& kernel : plan.kernels) bytes = std::max(bytes, kernel.scratch_bytes);
  return round_up(bytes, alignment(plan.target));
}

std::array<std::pair<const char*, int64_t>, 5> MemoryUse::parts() const {
  return {{{"state", state},
           {"arena", arena},
           {"inputs and outputs", inputs_and_outputs},
           {"constants", constants},
           {"workspaces", workspaces}}};
}

MemoryUse memory_use(const Plan& plan) {
  MemoryUse use{.constants = std::ssize(plan.constants),
                .arena = plan.arena_bytes,
                .workspaces = scratch_bytes_per_thread(plan) * plan.max_threads,
                .host_arena = plan.host_arena_bytes};
  for (const StateSlot& state : plan.state)
    (state.variable.is_on_host ? use.host_state : use.state) +=
        spanned_bytes(state.variable.type, state.strides);
  for (const Entry& entry : plan.entries) {
    for (const Variant& variant : entry.variants) {
      use.inputs_and_outputs =
          std::max(use.inputs_and_outputs, total_bytes(variant.inputs) + total_bytes(variant.outputs));
      if (plan.target == Target::cuda) use.workspaces = std::max(use.workspaces, total_bytes(variant.inputs));
    }
  }
  return use;
}

int64_t peak_bytes(const Plan& plan) { return memory_use(plan).total(); }

int64_t host_bytes(const Plan& plan) {
  const MemoryUse use = memory_use(plan);
  return use.host_state + use.host_arena;
}

bool is_on_host(const Plan& plan, const Buffer& buffer) {
  return buffer.space == Space::host ||
         (buffer.space == Space::state && plan.state[buffer.slot].variable.is_on_host);
}

}  // namespace gradplan::plan
