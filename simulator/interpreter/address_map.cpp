#include "simulator/interpreter/address_map.h"

#include <fmt/core.h>

#include <algorithm>

namespace gradplan::simulator {
namespace {

constexpr int kTagShift = 48;

bool overlap(const Window& a, const Window& b) {
  return a.place.region == b.place.region && a.place.offset < b.place.offset + b.bytes &&
         b.place.offset < a.place.offset + a.bytes;
}

/// The history needs an access to be as aligned in its region as its address is. So each shared variable gets
/// room of its own, in which it starts where its address says.
uint64_t shared_room(uint64_t bytes) { return (bytes + 31) / 16 * 16; }

uint64_t shared_storage(const Kernel& kernel, const Launch& launch) {
  uint64_t bytes = shared_room(launch.dynamic_shared_bytes);
  for (const KernelVariable& variable : kernel.variables) {
    if (variable.space == Space::shared) bytes += shared_room(variable.bytes);
  }
  return bytes;
}

}  // namespace

AddressMap::AddressMap(const Kernel& kernel, const Launch& launch, DeviceMemory& memory)
    : parameters_(kernel.parameter_bytes),
      shared_(shared_storage(kernel, launch)),
      local_(kernel.local_bytes * ptx::volume(launch.block)),
      shared_history_(shared_.history(), shared_.size()) {
  parameters_.write(0, launch.parameters);
  for (const KernelVariable& parameter : kernel.parameters) add_variable(parameter, parameters_, 0);
  add_variable(
      {"dynamic shared memory", Space::shared, kDynamicSharedAddress, 0, launch.dynamic_shared_bytes},
      shared_, 0);
  uint64_t shared_used = shared_room(launch.dynamic_shared_bytes);
  for (KernelVariable variable : kernel.variables) {
    if (variable.space == Space::local) {
      add_variable(variable, local_, kernel.local_bytes);
      continue;
    }
    variable.offset = shared_used + variable.address % 16;
    shared_used += shared_room(variable.bytes);
    add_variable(variable, shared_, 0);
  }

  if (kernel.argument_ranges) add_arguments(kernel, memory);
  for (auto& [address, allocation] : memory.allocations()) {
    if (kernel.argument_ranges && allocation.variable.empty()) continue;
    const bool writable = allocation.space == Space::global;
    windows_.push_back({.base = address,
                        .bytes = allocation.region.size(),
                        .place = {&allocation.region, 0},
                        .space = allocation.space,
                        .writable = writable,
                        .may_race = writable,
                        .name = allocation.variable.empty() ? "an allocation" : allocation.variable});
  }
  std::ranges::sort(windows_, {}, &Window::base);
}

void AddressMap::add_variable(const KernelVariable& variable, Region& region, uint64_t thread_stride) {
  windows_.push_back({.base = generic_base(variable.space) + variable.address,
                      .bytes = variable.bytes,
                      .place = {&region, variable.offset},
                      .thread_stride = thread_stride,
                      .space = variable.space,
                      .writable = variable.space != Space::parameter,
                      .may_race = variable.space == Space::shared,
                      .name = variable.name});
}

void AddressMap::add_arguments(const Kernel& kernel, DeviceMemory& memory) {
  std::vector<Window> arguments;
  for (const ptx::ArgumentRange& range : kernel.argument_ranges.value()) {
    const uint64_t index = arguments.size();
    const uint64_t offset = kernel.parameters[index].offset;
    const auto pointer = parameters_.load<uint64_t>(offset);
    const uint64_t tagged = pointer | (index + 1) << kTagShift;
    const std::string name = fmt::format("argument {}", index);
    parameters_.store(offset, tagged);
    arguments.push_back({.base = tagged,
                         .bytes = range.bytes,
                         .readable = range.readable,
                         .writable = range.writable,
                         .name = name});
    if (range.bytes == 0) continue;
    arguments.back().place =
        memory.locate(pointer, range.bytes, fmt::format("kernel '{}': {}", kernel.name, name));
  }
  // Memory that nothing in this launch may write needs no history.
  for (Window& argument : arguments) {
    argument.may_race = std::ranges::any_of(
        arguments, [&](const Window& other) { return other.writable && overlap(argument, other); });
    windows_.push_back(argument);
  }
}

const Window& AddressMap::nearest(uint64_t address) const {
  const auto after = std::ranges::upper_bound(windows_, address, {}, &Window::base);
  if (after == windows_.begin()) return *after;
  const Window& before = *(after - 1);
  if (after == windows_.end() || before.contains(address, 1)) return before;
  return address - (before.base + before.bytes) < after->base - address ? before : *after;
}

std::string AddressMap::describe(uint64_t address) const {
  const Window& window = nearest(address);
  const auto offset = static_cast<int64_t>(address - window.base);
  constexpr int64_t kFar = int64_t{1} << 39;
  if (offset < -kFar || offset > kFar) return fmt::format("address {:#x} (near no buffer)", address);
  return fmt::format("{} address {:#x} (offset {} of {}, which has {} bytes)", to_string(window.space),
                     (address - generic_base(window.space)) & low_bits(kTagShift), offset, window.name,
                     window.bytes);
}

void AddressMap::start_block() {
  shared_.poison(0, shared_.size());
  local_.poison(0, local_.size());
  shared_history_.forget();
}

}  // namespace gradplan::simulator
