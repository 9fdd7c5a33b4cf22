#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "simulator/memory/access_history.h"
#include "simulator/memory/sparse_array.h"

namespace gradplan::simulator {

/// What the host receives for a byte that nothing has written: NaN as a float, -1 as an integer.
constexpr std::byte kPoison{0xff};

/// Bytes that know whether they were ever written, and by whom. Callers check the bounds.
class Region {
 public:
  explicit Region(uint64_t size) : size_(size), bytes_(size), initialised_(size), history_(size) {}

  uint64_t size() const { return size_; }
  AccessHistory& history() { return history_; }

  /// From now on, bytes that nothing has written count as initialised zeros.
  void assume_zeros() { assumes_zeros_ = true; }

  template <class T>
  bool is_initialised(uint64_t offset) const {
    return missing<T>(offset) == 0;
  }

  /// Not 0 if a byte is uninitialised. `T` has at most 16.
  template <class T>
  uint64_t missing(uint64_t offset) const {
    if (assumes_zeros_) return 0;
    constexpr size_t kPart = std::min<size_t>(sizeof(T), 8);
    uint64_t first = 0;
    uint64_t last = 0;
    std::memcpy(&first, &initialised_[offset], kPart);
    std::memcpy(&last, &initialised_[offset + sizeof(T) - kPart], kPart);
    return (first & last) ^ ~uint64_t{0} >> (64 - 8 * kPart);
  }

  /// A bit for each of at most 16 bytes.
  uint16_t initialised_bits(uint64_t offset, uint32_t count) const {
    uint16_t bits = 0;
    for (uint32_t i = 0; i < count; ++i)
      bits |= static_cast<uint16_t>(is_initialised<std::byte>(offset + i)) << i;
    return bits;
  }

  template <class T>
  T load(uint64_t offset) const {
    T value;
    std::memcpy(&value, &bytes_[offset], sizeof(T));
    return value;
  }

  template <class T>
  void store(uint64_t offset, T value) {
    write(offset, std::as_bytes(std::span(&value, 1)));
  }

  void write(uint64_t offset, std::span<const std::byte> source) {
    if (source.empty()) return;
    std::memcpy(&bytes_[offset], source.data(), source.size());
    std::memset(&initialised_[offset], 0xff, source.size());
  }

  void read(uint64_t offset, std::span<std::byte> destination) const {
    for (std::byte& byte : destination) {
      byte = is_initialised<std::byte>(offset) ? bytes_[offset] : kPoison;
      ++offset;
    }
  }

  /// Bytes that were uninitialised in the source are so in the copy.
  void copy(uint64_t offset, const Region& source, uint64_t source_offset, uint64_t count) {
    std::memcpy(&bytes_[offset], &source.bytes_[source_offset], count);
    std::memcpy(&initialised_[offset], &source.initialised_[source_offset], count);
  }

  void poison(uint64_t offset, uint64_t count) { std::memset(&initialised_[offset], 0, count); }

  // Whole, aligned words can be in flight: they have their value, but are not initialised until they land.

  template <class T>
  void store_in_flight(uint64_t offset, const T& value) {
    std::memcpy(&bytes_[offset], &value, sizeof(T));
    std::memset(&initialised_[offset], kInFlight, sizeof(T));
  }

  void land(uint64_t offset, uint32_t count) {
    for (uint32_t i = 0; i < count; i += 4) std::memset(&initialised_[offset + i], 0xff, 4);
  }

  bool is_in_flight(uint64_t offset, uint32_t count) const {
    for (uint32_t i = 0; i < count; i += 4) {
      if (initialised_[offset + i] == kInFlight) return true;
    }
    return false;
  }

 private:
  static constexpr uint8_t kInFlight = 1;

  uint64_t size_;
  bool assumes_zeros_ = false;
  SparseArray<std::byte> bytes_;
  SparseArray<uint8_t> initialised_;
  AccessHistory history_;
};

}  // namespace gradplan::simulator
