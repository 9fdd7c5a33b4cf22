#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "tests/simulator/memory/access_history.h"
#include "tests/simulator/memory/sparse_array.h"

namespace gradplan::simulator {

/// What the host receives for a byte that nothing has written: NaN as a float, -1 as an integer.
constexpr std::byte kPoison{0xff};

/// Bytes that know whether they were ever written, and by whom. Callers check the bounds.
class Region {
 public:
  explicit Region(uint64_t size) : size_(size), bytes_(size), initialised_(size), history_(size) {}

  uint64_t size() const { return size_; }
  AccessHistory& history() { return history_; }

  template <class T>
  bool is_initialised(uint64_t offset) const {
    uint64_t flags = 0;
    std::memcpy(&flags, &initialised_[offset], sizeof(T));
    return flags == ~uint64_t{0} >> (64 - 8 * sizeof(T));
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
      byte = initialised_[offset] != 0 ? bytes_[offset] : kPoison;
      ++offset;
    }
  }

  /// Bytes that were uninitialised in the source are so in the copy.
  void copy(uint64_t offset, const Region& source, uint64_t source_offset, uint64_t count) {
    std::memcpy(&bytes_[offset], &source.bytes_[source_offset], count);
    std::memcpy(&initialised_[offset], &source.initialised_[source_offset], count);
  }

  void poison(uint64_t offset, uint64_t count) { std::memset(&initialised_[offset], 0, count); }

 private:
  uint64_t size_;
  SparseArray<std::byte> bytes_;
  SparseArray<uint8_t> initialised_;
  AccessHistory history_;
};

}  // namespace gradplan::simulator
