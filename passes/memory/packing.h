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

/// When pack() stops looking for a smaller arena. The defaults suit a compiler that packs many times.
struct PackingEffort {
  /// Steps of about a nanosecond each. A clock would make the result vary.
  int64_t work = 80'000'000;
  int64_t enough_bytes = 0;     ///< An arena of this size will do,
  double enough_waste = 0.002;  ///< and so will one that exceeds live_bytes() by this fraction.
};

/// Gives each buffer an offset, so that buffers that are alive together share no byte. The offsets and the
/// arena's size are multiples of `alignment`. A buffer with no bytes or no time takes no room, and gets
/// offset 0.
///
/// The result depends on the arguments alone. It may exceed live_bytes(), which not every problem can reach.
/// Throws UserError if the sizes add up to more than 2^61 bytes.
Packing pack(std::span<const Lifetime> buffers, int64_t alignment, const PackingEffort& effort = {});

/// The most bytes alive at once, with each size rounded up to `alignment`. No packing is smaller.
int64_t live_bytes(std::span<const Lifetime> buffers, int64_t alignment);

}  // namespace gradplan::passes
