#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace gradplan::passes {

/// A buffer of `bytes` that is alive at the times begin <= t < end.
struct Lifetime {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t bytes = 0;
};

struct Packing {
  std::vector<int64_t> offsets;  ///< One for each buffer, in the order given.
  int64_t arena_bytes = 0;
};

/// Gives each buffer an offset, so that buffers that are alive together share no byte. The offsets and the
/// arena's size are multiples of `alignment`. A buffer with no bytes or no time takes no room, and gets
/// offset 0.
///
/// The result depends on the arguments alone. It is the best of a few greedy attempts, so it may exceed
/// live_bytes(). Throws UserError if the sizes add up to more than 64 bits can count.
Packing pack(std::span<const Lifetime> buffers, int64_t alignment);

/// The most bytes alive at once, with each size rounded up to `alignment`. No packing is smaller.
int64_t live_bytes(std::span<const Lifetime> buffers, int64_t alignment);

}  // namespace gradplan::passes
