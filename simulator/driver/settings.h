#pragma once

#include <cstdint>

namespace gradplan::simulator {

/// What is the matter with cuBLASLt and cuDNN.
enum class Flaw : uint8_t { none, refuses, fails, wrong, imprecise, idle, uncapturable, crashes };

/// What a library with Flaw::wrong makes of the element at a position of its result.
inline float spoiled(float value, uint64_t position) {
  return position % 11 == 0 ? value + 1 + value / 8 : value;
}

/// The simulated machine. docs/simulator.md lists the environment variables that choose it.
struct Settings {
  int device_count = 1;
  int compute_capability = 80;
  uint64_t memory_bytes = uint64_t{16} << 30;
  int driver_version = 13000;
  Flaw flaw = Flaw::none;
  bool has_cublaslt_algorithms = true;
  uint64_t seed = 0;  ///< Of the order in which streams run.

  /// Reads the environment afresh, so that one test program can try several machines.
  static Settings current();

  /// A library that acts otherwise is another version of it.
  int library_patch() const { return 2 * static_cast<int>(flaw) + (has_cublaslt_algorithms ? 0 : 1); }
  int max_ptx_version() const;
  /// Static plus dynamic, for a kernel that has opted in.
  uint64_t max_shared_bytes() const;
};

constexpr uint64_t kDefaultSharedBytes = uint64_t{48} * 1024;
constexpr uint32_t kMaxBlockThreads = 1024;
constexpr uint32_t kMaxBlockZ = 64;
constexpr uint32_t kMaxGridX = 0x7fffffff;
constexpr uint32_t kMaxGridYZ = 65535;

}  // namespace gradplan::simulator
