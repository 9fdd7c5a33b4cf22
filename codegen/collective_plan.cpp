#include "codegen/collective_plan.h"

#include <algorithm>

namespace gradplan::codegen {
namespace {

bool is_bucket(const plan::Launch& launch) {
  return launch.collective() != nullptr && launch.collective()->is_in_place();
}

/// The first later launch that touches what a collective writes, or else the collective itself.
int64_t first_user(const plan::Variant& variant, int64_t collective) {
  const auto is_result = [&](const plan::Argument& used) {
    return std::ranges::any_of(variant.launches[collective].arguments, [&](const plan::Argument& own) {
      return own.buffer == used.buffer && own.access != plan::Access::read;
    });
  };
  for (int64_t index = collective + 1; index < std::ssize(variant.launches); ++index) {
    if (std::ranges::any_of(variant.launches[index].arguments, is_result)) return index;
  }
  return collective;
}

bool clash(const plan::Variant& variant, const plan::Argument& a, const plan::Argument& b) {
  if (a.buffer == b.buffer) return a.access != plan::Access::read || b.access != plan::Access::read;
  const plan::Buffer& x = variant.buffers[a.buffer];
  const plan::Buffer& y = variant.buffers[b.buffer];
  return x.space == plan::Space::arena && y.space == plan::Space::arena && x.offset < y.offset + y.bytes &&
         y.offset < x.offset + x.bytes;
}

}  // namespace

void complete_collectives(plan::Variant& variant, int64_t alignment) {
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    plan::Launch& launch = variant.launches[index];
    auto* collective = std::get_if<plan::Collective>(&launch.action);
    if (collective == nullptr) continue;
    int64_t bytes = is_bucket(launch) ? 0 : INT64_MAX;
    int64_t first = index;
    int64_t last = first_user(variant, index);
    for (const plan::Argument& argument : launch.arguments) {
      plan::Buffer& buffer = variant.buffers[argument.buffer];
      bytes = is_bucket(launch) ? round_up(bytes, alignment) + buffer.bytes : std::min(bytes, buffer.bytes);
      buffer.last = std::max(buffer.last, last);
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
  std::vector<int64_t> running;
  std::optional<int64_t> latest_kernel;
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    plan::Launch& launch = variant.launches[index];
    if (launch.collective() != nullptr) {
      launch.stream = 1;
      if (latest_kernel) launch.waits = {*latest_kernel};
      running.push_back(index);
      continue;
    }
    latest_kernel = index;
    const auto is_in_the_way = [&](int64_t collective) {
      const auto clashes = [&](const plan::Argument& a, const plan::Argument& b) {
        return clash(variant, a, b);
      };
      return std::ranges::find_first_of(launch.arguments, variant.launches[collective].arguments, clashes) !=
             launch.arguments.end();
    };
    const auto awaited = std::ranges::find_if(running.rbegin(), running.rend(), is_in_the_way);
    if (awaited == running.rend()) continue;
    launch.waits = {*awaited};
    running.erase(running.begin(), awaited.base());
  }
}

}  // namespace gradplan::codegen
