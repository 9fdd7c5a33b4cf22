#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "support/shared_bytes.h"

namespace gradplan {

/// XXH3, 64 bits. Files hold its results, so it must never change.
uint64_t hash_bytes(std::span<const std::byte> bytes, uint64_t seed = 0);

/// hash_bytes() of the pieces, joined. It streams them.
uint64_t hash_pieces(std::span<const SharedBytes> pieces);

}  // namespace gradplan
