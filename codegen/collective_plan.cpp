#include "codegen/collective_plan.h"

#include <algorithm>

#include "codegen/hazards.h"
#include "plan/collectives.h"

namespace gradplan::codegen {
namespace {

// The source of a collective lasts through so many launches at most. Then one that needs its bytes must wait.
constexpr int64_t kMaxLaunchesBeside = 12;

bool is_bucket(const plan::Launch& launch) {
  return launch.collective() != nullptr && launch.collective()->is_in_place();
}

/// For each launch, the first later one that touches what it writes, or else the launch itself.
std::vector<int64_t> first_users(const plan::Variant& variant) {
  constexpr int64_t kNever = INT64_MAX;
  std::vector<int64_t> next_uses(variant.buffers.size(), kNever);
  std::vector<int64_t> users(variant.launches.size());
  for (int64_t index = std::ssize(users) - 1; index >= 0; --index) {
    const std::vector<plan::Argument>& arguments = variant.launches[index].arguments;
    int64_t user = kNever;
    for (const plan::Argument& argument : arguments) {
      if (argument.access != plan::Access::read) user = std::min(user, next_uses[argument.buffer]);
    }
    users[index] = user == kNever ? index : user;
    for (const plan::Argument& argument : arguments) next_uses[argument.buffer] = index;
  }
  return users;
}

}  // namespace

void complete_collectives(plan::Variant& variant, int64_t alignment) {
  const std::vector<int64_t> users = first_users(variant);
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    plan::Launch& launch = variant.launches[index];
    auto* collective = std::get_if<plan::Collective>(&launch.action);
    if (collective == nullptr) continue;
    int64_t bytes = is_bucket(launch) ? 0 : INT64_MAX;
    int64_t first = index;
    int64_t last = users[index];
    for (const plan::Argument& argument : launch.arguments) {
      plan::Buffer& buffer = variant.buffers[argument.buffer];
      bytes = is_bucket(launch) ? round_up(bytes, alignment) + buffer.bytes : std::min(bytes, buffer.bytes);
      const bool is_source = argument.access == plan::Access::read;
      buffer.last = std::max(buffer.last, is_source ? std::min(last, index + kMaxLaunchesBeside) : last);
      first = std::min(first, buffer.first);
      if (is_bucket(launch)) last = buffer.last;
    }
    collective->count = bytes / byte_size(collective->dtype);
    if (!is_bucket(launch)) continue;
    for (const plan::Argument& argument : launch.arguments) {
      variant.buffers[argument.buffer].first = first;
      variant.buffers[argument.buffer].last = last;
    }
  }
}

passes::Packing pack_with_buckets(const plan::Variant& variant, std::vector<passes::Lifetime> lifetimes,
                                  int64_t alignment, const passes::PackingEffort& effort) {
  struct Member {
    int64_t buffer;
    int64_t leader;
    int64_t offset;
  };
  std::vector<Member> members;
  for (const plan::Launch& launch : variant.launches) {
    if (!is_bucket(launch)) continue;
    const int64_t leader = launch.arguments[0].buffer;
    passes::Lifetime& whole = lifetimes[leader];
    for (const plan::Argument& argument : std::span(launch.arguments).subspan(1)) {
      passes::Lifetime& part = lifetimes[argument.buffer];
      members.push_back({argument.buffer, leader, round_up(whole.bytes, alignment)});
      whole = {std::min(whole.begin, part.begin), std::max(whole.end, part.end),
               members.back().offset + part.bytes};
      part.bytes = 0;
    }
  }
  passes::Packing packing = passes::pack(lifetimes, alignment, effort);
  for (const Member& member : members)
    packing.offsets[member.buffer] = packing.offsets[member.leader] + member.offset;
  return packing;
}

void overlap_collectives(plan::Variant& variant) {
  if (!plan::has_collectives(variant)) return;
  const Dependencies dependencies = data_and_reuse_hazards(variant);
  int64_t first_unfinished = 0;  // Collectives end in order, so a wait covers all earlier ones too.
  std::optional<int64_t> latest_kernel;
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    plan::Launch& launch = variant.launches[index];
    if (launch.collective() != nullptr) {
      launch.stream = 1;
      if (latest_kernel) launch.waits = {*latest_kernel};
      continue;
    }
    latest_kernel = index;
    for (const int64_t earlier : dependencies[index]) {
      if (earlier < first_unfinished || variant.launches[earlier].collective() == nullptr) continue;
      launch.waits = {earlier};
      first_unfinished = earlier + 1;
    }
  }
}

}  // namespace gradplan::codegen
