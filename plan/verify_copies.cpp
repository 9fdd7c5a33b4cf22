#include <algorithm>

#include "plan/memory_use.h"
#include "plan/verify.h"

namespace gradplan::plan {
namespace {

void check_copy(const Plan& plan, const Variant& variant, int64_t index) {
  const Launch& launch = variant.launches[index];
  const std::vector<Argument>& arguments = launch.arguments;
  const std::string name = launch_name(variant, index);
  user_check(
      arguments.size() == 2 && arguments[0].access == Access::read && arguments[1].access == Access::write,
      "{} is a copy, so it must read one buffer and write another", name);
  const Buffer& source = variant.buffers[arguments[0].buffer];
  const Buffer& target = variant.buffers[arguments[1].buffer];
  const bool is_to_host = launch.copy()->is_to_host;
  user_check(is_on_host(plan, source) != is_to_host && is_on_host(plan, target) == is_to_host,
             "{} copies {} to {}, which is not {} the host", name, buffer_name(source), buffer_name(target),
             is_to_host ? "from the device to" : "to the device from");
  const auto is_whole = [&](const Argument& argument) {
    return argument.begin == 0 && argument.end == source.bytes;
  };
  user_check(source.bytes == target.bytes && std::ranges::all_of(arguments, is_whole),
             "{} does not copy all of {} to all of {}", name, buffer_name(source), buffer_name(target));
}

void check_host_arena(const Variant& variant) {
  std::vector<const Buffer*> buffers;
  for (const Buffer& buffer : variant.buffers) {
    if (buffer.space == Space::host) buffers.push_back(&buffer);
  }
  std::ranges::stable_sort(buffers, {}, &Buffer::offset);
  for (size_t i = 1; i < buffers.size(); ++i) {
    user_check(buffers[i - 1]->offset + buffers[i - 1]->bytes <= buffers[i]->offset,
               "{} and {} share byte {} of the host arena", buffer_name(*buffers[i - 1]),
               buffer_name(*buffers[i]), buffers[i]->offset);
  }
}

}  // namespace

void verify_copies(const Plan& plan, const Variant& variant) {
  check_host_arena(variant);
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    if (variant.launches[index].copy() != nullptr) {
      check_copy(plan, variant, index);
      continue;
    }
    for (const Argument& argument : variant.launches[index].arguments) {
      const Buffer& buffer = variant.buffers[argument.buffer];
      if (is_on_host(plan, buffer))
        user_error("{} touches {}, which is on the host", launch_name(variant, index), buffer_name(buffer));
    }
  }
}

}  // namespace gradplan::plan
