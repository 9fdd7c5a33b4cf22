#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "simulator/memory/device_memory.h"
#include "simulator/memory/elements.h"

namespace gradplan::simulator {

using Numbers = std::vector<int64_t>;

struct Tensor {
  Numbers shape;
  Numbers strides;  ///< In elements.
  Element element = Element::f32;
  int64_t uid = 0;
  int64_t alignment = 0;
  Place place;

  uint32_t element_bytes() const { return element == Element::f32 ? 4 : 2; }
  /// From the first element to the end of the last.
  uint64_t span_bytes() const;
};

/// A cross-correlation y of x with w. Any one of the three may be what is made, from the other two.
struct Convolution {
  enum Role : uint8_t { x, w, y };

  std::array<Tensor, 3> tensors;
  Role made = y;
  Numbers stride;
  Numbers dilation;
  Numbers padding;  ///< Before each axis.
  bool rounds_to_tf32 = false;
  bool is_wrong = false;
  Place workspace;
  uint64_t workspace_bytes = 0;
};

/// Sums in f32, and leaves the workspace uninitialised. Throws a Fault if an input is uninitialised, or if an
/// element of the result or of the workspace is also something else.
void run_convolution(const Convolution& convolution);

}  // namespace gradplan::simulator
