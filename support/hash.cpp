#include "support/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace gradplan {

uint64_t hash_bytes(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

uint64_t hash_pieces(std::span<const SharedBytes> pieces) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for (const SharedBytes& piece : pieces) {
    piece.stream([&](size_t, std::span<const std::byte> chunk) {
      XXH3_64bits_update(&state, chunk.data(), chunk.size());
    });
  }
  return XXH3_64bits_digest(&state);
}

}  // namespace gradplan
