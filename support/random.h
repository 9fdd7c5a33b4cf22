#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

#include "support/hash.h"

namespace gradplan {

/// SplitMix64, with its own distributions: those of <random> differ between standard libraries.
class Random {
 public:
  /// Each name gives an independent stream, so adding a use of randomness changes no other.
  Random(uint64_t seed, std::string_view name) : state_(hash_bytes(std::as_bytes(std::span(name)), seed)) {}

  uint64_t bits() {
    uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
    return mixed ^ (mixed >> 31);
  }

  /// In [0, limit). The bias, limit / 2^64, is too small to observe.
  uint64_t below(uint64_t limit) { return bits() % limit; }

  /// In [0, 1).
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }

  /// Mean 0 and variance 1, by the Box-Muller transform.
  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  }

 private:
  uint64_t state_;
};

}  // namespace gradplan
