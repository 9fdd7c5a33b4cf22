#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "simulator/interpreter/launch.h"
#include "simulator/sample/banks.h"

namespace gradplan::simulator {

/// Global memory moves in sectors of this many bytes.
constexpr uint64_t kSectorBytes = 32;

/// Reads or writes of global memory.
struct Traffic {
  uint64_t requested_bytes = 0;  ///< Summed over the lanes.
  uint64_t used_bytes = 0;       ///< The distinct ones among them.
  uint64_t sector_bytes = 0;     ///< Of the distinct sectors that hold those.

  Traffic& operator+=(const Traffic& other);
  bool operator==(const Traffic&) const = default;
};

/// What some instructions did. Bytes and sectors are distinct within each request of a warp.
struct Counts {
  uint64_t executions = 0;  ///< By warps.
  Traffic reads;
  Traffic writes;
  Wavefronts shared;

  Counts& operator+=(const Counts& other);
};

class Counters : public Observer {
 public:
  explicit Counters(const Kernel& kernel) : kernel_(kernel), counts_(kernel.instructions.size()) {}

  const std::vector<Counts>& by_instruction() const { return counts_; }
  Counts total() const;
  /// Here bytes and sectors are distinct within each block, as a cache would make them.
  const Traffic& block_reads() const { return reads_.traffic; }
  const Traffic& block_writes() const { return writes_.traffic; }

  void ran(uint32_t first, uint32_t end) override;
  void accessed(uint32_t instruction, Space space, const WarpAccess& access, uint64_t shift) override;
  void ended_block() override;

 private:
  struct Footprint {
    std::unordered_map<uint64_t, uint32_t> sectors;  ///< A bit for each byte that this block has used.
    Traffic traffic;
  };

  const Kernel& kernel_;
  std::vector<Counts> counts_;
  Footprint reads_;
  Footprint writes_;
};

}  // namespace gradplan::simulator
