#pragma once

#include <array>
#include <vector>

#include "simulator/interpreter/warp.h"

namespace gradplan::simulator {

/// The barriers of one block.
class Barriers {
 public:
  Barriers(Block& block, std::vector<Warp>& warps) : block_(block), warps_(warps) {}

  /// Needs every thread to have exited or to wait at a barrier. Lets some go on, or returns false if all have
  /// exited. Throws a Fault if none ever can.
  bool open();

 private:
  /// A barrier with a thread count. Its masks have a bit for each warp.
  struct Counted {
    uint32_t threads = 0;
    uint32_t arrived = 0;
    uint32_t waiting = 0;
    WarpEpochs ordered{};
  };

  const Instruction& instruction_at(const Warp::Path& path) const {
    return block_.kernel.instructions[path.pc];
  }
  void require_same_barrier(const Warp& waiter, const Warp& other) const;
  bool arrive(int index);
  void open_for_all(const Warp& waiter);
  void reduce(const Instruction& barrier);

  Block& block_;
  std::vector<Warp>& warps_;
  std::vector<Counted> counted_;  ///< Empty until one is used.
  uint32_t waiting_ = 0;          ///< The warps that have been counted at one, and wait there.
};

}  // namespace gradplan::simulator
