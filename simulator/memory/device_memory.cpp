#include "simulator/memory/device_memory.h"

#include <atomic>
#include <limits>

#include "simulator/fault.h"

namespace gradplan::simulator {
namespace {

/// Linux maps nothing here, so a host that follows a device pointer crashes, as it would with a real one.
constexpr uint64_t kFirstAddress = 0x2000'0000'0100;
constexpr uint64_t kGap = uint64_t{1} << 20;

uint64_t reserve_addresses(uint64_t bytes) {
  static std::atomic<uint64_t> next{kFirstAddress};
  return next.fetch_add((bytes / kGap + 2) * kGap);
}

}  // namespace

uint64_t DeviceMemory::allocate(uint64_t bytes, Space space, const std::string& variable) {
  const uint64_t address = reserve_addresses(bytes);
  Allocation& allocation = allocations_.try_emplace(address, bytes).first->second;
  allocation.space = space;
  allocation.variable = variable;
  used_bytes_ += bytes;
  return address;
}

void DeviceMemory::free(uint64_t address) {
  const auto found = allocations_.find(address);
  if (found == allocations_.end()) {
    fault(FaultKind::api_misuse, "{:#x} is not the start of a live allocation", address);
  }
  used_bytes_ -= found->second.region.size();
  allocations_.erase(found);
}

Place DeviceMemory::locate(uint64_t address, uint64_t bytes, std::string_view what) {
  auto found = allocations_.upper_bound(address);
  if (found != allocations_.begin()) {
    --found;
    Region& region = found->second.region;
    const uint64_t offset = address - found->first;
    if (offset <= region.size()) {
      if (bytes <= region.size() - offset) return {&region, offset};
      fault(FaultKind::out_of_bounds,
            "{} has {} bytes at {:#x}, which is offset {} of an allocation of {} bytes", what, bytes, address,
            offset, region.size());
    }
  }
  fault(FaultKind::out_of_bounds, "{} is at {:#x}, which is in no live allocation", what, address);
}

Epoch DeviceMemory::advance_time() {
  if (now_ == std::numeric_limits<Epoch>::max()) {
    throw std::overflow_error("the simulator cannot run more than 2^32 blocks and barriers in one context");
  }
  return ++now_;
}

}  // namespace gradplan::simulator
