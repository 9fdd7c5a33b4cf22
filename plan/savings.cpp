#include "plan/savings.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/units.h"

namespace gradplan::plan {
namespace {

/// The most of any variant.
double largest_share(const Plan& plan, double Estimate::* kind) {
  double share = 0;
  for (const Entry& entry : plan.entries) {
    for (const Variant& variant : entry.variants) share = std::max(share, variant.estimate.*kind);
  }
  return share;
}

std::vector<std::string> describe_state(const Plan& plan, StateShare PlacedState::* place) {
  std::vector<std::string> parts;
  for (const auto& [role, noun] :
       {std::pair(StateRole::parameter, "parameter"), {StateRole::optimizer, "optimizer tensor"}}) {
    const PlacedState state(plan, role);
    const auto [tensors, bytes] = state.*place;
    if (tensors > 0)
      parts.push_back(
          fmt::format("{} of {} ({})", tensors, counted(state.tensors, noun), format_bytes(bytes)));
  }
  return parts;
}

}  // namespace

PlacedState::PlacedState(const Plan& plan, StateRole role) {
  for (const StateSlot& slot : plan.state) {
    const StateVariable& variable = slot.variable;
    if (variable.role != role) continue;
    const auto add_to = [&](StateShare& share) {
      share = {share.tensors + 1, share.bytes + std::min(variable.type.bytes(), INT64_MAX - share.bytes)};
    };
    ++tensors;
    if (variable.is_sharded()) add_to(sharded);
    if (variable.is_on_host) add_to(on_host);
  }
}

std::vector<std::string> describe_savings(const Plan& plan) {
  std::vector<std::string> lines;
  const auto cost = [&](double Estimate::* kind) {
    return fmt::format("an estimated {:.0f}% of a step", 100 * largest_share(plan, kind));
  };
  if (const auto parts = describe_state(plan, &PlacedState::sharded); !parts.empty()) {
    lines.push_back(fmt::format("sharded over {} replicas: {}; all exchanges take {}", plan.replicas,
                                fmt::join(parts, ", "), cost(&Estimate::exchanging)));
  }
  std::vector<std::string> moved = describe_state(plan, &PlacedState::on_host);
  if (plan.host_arena_bytes > 0)
    moved.push_back(fmt::format("activations ({})", format_bytes(plan.host_arena_bytes)));
  if (!moved.empty())
    lines.push_back(fmt::format("moved to the host: {}; the copies take {}", fmt::join(moved, ", "),
                                cost(&Estimate::copying)));
  if (largest_share(plan, &Estimate::recomputing) > 0)
    lines.push_back("recomputed values, which takes " + cost(&Estimate::recomputing));
  return lines;
}

}  // namespace gradplan::plan
