#include <algorithm>

#include "plan/collectives.h"
#include "plan/verify.h"

namespace gradplan::plan {
namespace {

/// The gaps need no proof of their own: no other buffer can start in one, and none can reach into one without
/// crossing the member before it.
void check_bucket(const Variant& variant, const Launch& launch, int64_t alignment) {
  const Collective& collective = *launch.collective();
  const int64_t start = variant.buffers[launch.arguments[0].buffer].offset;
  int64_t end = start;
  for (const Argument& argument : launch.arguments) {
    const Buffer& member = variant.buffers[argument.buffer];
    user_check(member.space == Space::arena && member.offset == round_up(end, alignment),
               "{} does not follow on in its bucket", buffer_name(member));
    user_check(argument.access == Access::read_write, "it does not update {}", buffer_name(member));
    user_check(collective.kind == Collective::Kind::broadcast || member.type.dtype == collective.dtype,
               "it takes {} for {}", buffer_name(member), to_string(collective.dtype));
    end = member.offset + member.bytes;
  }
  user_check(collective.count * byte_size(collective.dtype) == end - start,
             "it exchanges {} bytes, and its bucket has {}", collective.count * byte_size(collective.dtype),
             end - start);
}

void check_parts(const Launch& launch, int64_t replicas) {
  const Collective& collective = *launch.collective();
  const std::vector<Argument>& arguments = launch.arguments;
  user_check(
      arguments.size() == 2 && arguments[0].access == Access::read && arguments[1].access == Access::write,
      "it must read one buffer and write another");
  const bool gathers = collective.kind == Collective::Kind::all_gather;
  const int64_t part = arguments[gathers ? 0 : 1].end;
  const int64_t whole = arguments[gathers ? 1 : 0].end;
  user_check(part == collective.count * byte_size(collective.dtype) && whole % replicas == 0 &&
                 whole / replicas == part,
             "its buffers have {} and {} bytes, which do not suit {} replicas with {} elements each", part,
             whole, replicas, collective.count);
}

void check_buffers(const Plan& plan, const Variant& variant, const Launch& launch) {
  user_check(!launch.arguments.empty(), "it has no buffer");
  for (const Argument& argument : launch.arguments) {
    const Buffer& buffer = variant.buffers[argument.buffer];
    user_check(argument.begin == 0 && argument.end == buffer.bytes, "it declares only part of {}",
               buffer_name(buffer));
  }
  if (launch.collective()->is_in_place()) {
    check_bucket(variant, launch, alignment(plan.target));
  } else {
    check_parts(launch, plan.replicas);
  }
}

/// Whether what is last written to the final status is computed from what an `all_gather` or an `all_reduce`
/// gave.
bool is_status_agreed(const Variant& variant) {
  std::vector<bool> is_informed(variant.buffers.size());
  bool is_agreed = false;
  for (const Launch& launch : variant.launches) {
    bool informs = std::ranges::any_of(launch.arguments, [&](const Argument& argument) {
      return argument.access != Access::write && is_informed[argument.buffer];
    });
    if (const Collective* collective = launch.collective())
      informs = collective->kind == Collective::Kind::all_gather ||
                collective->kind == Collective::Kind::all_reduce;
    for (const Argument& argument : launch.arguments) {
      if (argument.access == Access::read) continue;
      is_informed[argument.buffer] = informs;
      const Buffer& buffer = variant.buffers[argument.buffer];
      if (buffer.space == Space::status && buffer.slot == 0) is_agreed = informs;
    }
  }
  return is_agreed;
}

}  // namespace

void verify_collectives(const Plan& plan, const Variant& variant) {
  std::optional<int64_t> previous;
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    const Launch& launch = variant.launches[index];
    if (launch.collective() == nullptr) continue;
    try {
      check_buffers(plan, variant, launch);
    } catch (const UserError& fault) {
      user_error("{}, the {}: {}", launch_name(variant, index), to_string(launch.collective()->kind),
                 fault.what());
    }
    if (previous && variant.launches[*previous].stream != launch.stream) {
      user_error(
          "the collectives of {} and {} are on different streams, so replicas could enter them in different "
          "orders",
          launch_name(variant, *previous), launch_name(variant, index));
    }
    previous = index;
  }
  user_check(!previous || variant.checks.empty() || is_status_agreed(variant),
             "the status is one replica's own, so that replica could stop while the others wait for it");
}

}  // namespace gradplan::plan
