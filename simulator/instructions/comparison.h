#pragma once

#include <cstdint>
#include <type_traits>

namespace gradplan::simulator {

// A comparison is the set of relations for which it holds.
constexpr uint32_t kLess = 1;
constexpr uint32_t kEqual = 2;
constexpr uint32_t kGreater = 4;
constexpr uint32_t kUnordered = 8;

template <class T>
bool holds(uint32_t comparison, T a, T b) {
  uint32_t relation = std::is_floating_point_v<T> ? kUnordered : kEqual;
  if constexpr (std::is_floating_point_v<T>) relation = a == b ? kEqual : relation;
  relation = a < b ? kLess : relation;
  relation = a > b ? kGreater : relation;
  return (comparison & relation) != 0;
}

}  // namespace gradplan::simulator
