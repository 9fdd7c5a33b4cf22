#pragma once

#include <cuda.h>

#include <span>
#include <string>
#include <vector>

#include "simulator/memory/device_memory.h"

namespace gradplan::simulator {

/// Device memory that a piece of work may touch.
struct Touch {
  Place place;
  uint64_t bytes = 0;
  bool reads = true;
  bool writes = false;
  bool is_whole_buffer = false;  ///< As a kernel's argument is.
};

inline Touch reading(Place place, uint64_t bytes) { return {place, bytes}; }
inline Touch writing(Place place, uint64_t bytes) { return {place, bytes, false, true}; }

/// All that a piece of work uses. What it leaves out is not checked.
struct Footprint {
  std::string name;  ///< For messages.
  std::vector<Touch> touches;
  std::span<const std::byte> pinned;  ///< Which the host must leave alone meanwhile.
  bool writes_pinned = false;
  CUmodule module = nullptr;
  const void* library = nullptr;  ///< An object of another stand-in, such as a communicator.
};

}  // namespace gradplan::simulator
