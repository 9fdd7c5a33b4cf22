#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "simulator/interpreter/launch.h"
#include "simulator/memory/shared_history.h"

namespace gradplan::simulator {

/// A run of generic addresses that a kernel may touch: an argument, an allocation or a variable.
struct Window {
  uint64_t base = 0;
  uint64_t bytes = 0;
  Place place;
  uint64_t thread_stride = 0;  ///< Each thread has its own copy of a local variable.
  Space space = Space::global;
  bool readable = true;
  bool writable = true;
  bool may_race = false;
  std::string name;

  bool contains(uint64_t address, uint64_t count) const {
    return address - base < bytes && count <= bytes - (address - base);
  }
};

/// All the memory that one launch can reach.
///
/// If the kernel declares its argument ranges, each pointer that it receives carries the argument's number in
/// its unused top bits. Address arithmetic keeps that tag, so an access that strays from one argument into
/// its neighbour is still out of bounds.
class AddressMap {
 public:
  AddressMap(const Kernel& kernel, const Launch& launch, DeviceMemory& memory);

  /// The window that holds the address, or else the closest one.
  const Window& nearest(uint64_t address) const;

  /// "global address 0x2000000140 (offset 64 of argument 1, which has 64 bytes)"
  std::string describe(uint64_t address) const;

  Region& shared_memory() { return shared_; }
  SharedHistory& shared_history() { return shared_history_; }

  /// Forgets what the last block left in shared and local memory.
  void start_block();

 private:
  void add_variable(const KernelVariable& variable, Region& region, uint64_t thread_stride);
  void add_arguments(const Kernel& kernel, DeviceMemory& memory);

  Region parameters_;
  Region shared_;
  Region local_;
  SharedHistory shared_history_;
  std::vector<Window> windows_;  ///< In order of their bases.
};

}  // namespace gradplan::simulator
