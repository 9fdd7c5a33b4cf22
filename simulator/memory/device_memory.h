#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "simulator/memory/region.h"
#include "simulator/ptx/types.h"

namespace gradplan::simulator {

struct Allocation {
  explicit Allocation(uint64_t bytes) : region(bytes) {}

  Region region;
  Space space = Space::global;
  std::string variable;  ///< The name, if this is a module's variable.
};

/// A byte of device memory.
struct Place {
  Region* region = nullptr;
  uint64_t offset = 0;
};

/// One device's global and constant memory. Addresses are never reused, not even by another device, so a
/// stale or foreign pointer always faults.
class DeviceMemory {
 public:
  /// Uninitialised memory, aligned to 256 bytes and no more.
  uint64_t allocate(uint64_t bytes, Space space = Space::global, const std::string& variable = {});
  void free(uint64_t address);

  /// Throws a Fault, whose message begins with `what`, unless the range lies in one allocation.
  Place locate(uint64_t address, uint64_t bytes, std::string_view what);

  std::map<uint64_t, Allocation>& allocations() { return allocations_; }
  uint64_t used_bytes() const { return used_bytes_; }

  Epoch now() const { return now_; }
  Epoch advance_time();

 private:
  std::map<uint64_t, Allocation> allocations_;
  uint64_t used_bytes_ = 0;
  Epoch now_ = 0;
};

}  // namespace gradplan::simulator
