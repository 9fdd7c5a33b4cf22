#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace gradplan {

/// XXH3, 64 bits. Files hold its results, so it must never change.
uint64_t hash_bytes(std::span<const std::byte> bytes, uint64_t seed = 0);

}  // namespace gradplan
