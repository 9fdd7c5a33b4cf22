#pragma once

#include <algorithm>
#include <numeric>

#include "ir/attributes.h"

/// Small operations on lists of axes.
namespace gradplan::ir {

template <class Range, class T>
bool contains(const Range& range, const T& value) {
  return std::find(range.begin(), range.end(), value) != range.end();
}

/// Where `value` is in `range`, or the size of `range`.
template <class Range, class T>
int64_t position_of(const Range& range, const T& value) {
  return std::find(range.begin(), range.end(), value) - range.begin();
}

/// begin, begin + 1, ..., end - 1
inline Ints axis_range(int64_t begin, int64_t end) {
  Ints axes(end - begin);
  std::iota(axes.begin(), axes.end(), begin);
  return axes;
}

/// The axes below `rank` that are not in `axes`.
inline Ints other_axes(int64_t rank, const Ints& axes) {
  Ints others = axis_range(0, rank);
  std::erase_if(others, [&](int64_t axis) { return contains(axes, axis); });
  return others;
}

/// values[axes[0]], values[axes[1]], ...
template <class T>
std::vector<T> pick(const std::vector<T>& values, const Ints& axes) {
  std::vector<T> picked;
  picked.reserve(axes.size());
  for (const int64_t axis : axes) picked.push_back(values[axis]);
  return picked;
}

inline bool is_permutation(const Ints& axes, int64_t rank) {
  return std::ssize(axes) == rank && other_axes(rank, axes).empty();
}

inline Ints inverse_permutation(const Ints& permutation) {
  Ints inverse(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverse[permutation[i]] = i;
  return inverse;
}

}  // namespace gradplan::ir
