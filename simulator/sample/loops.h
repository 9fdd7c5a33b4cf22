#pragma once

#include <vector>

#include "simulator/interpreter/kernel.h"

namespace gradplan::simulator {

struct LoopPosition {
  int depth = 0;          ///< How many loops the instruction is in.
  bool is_inner = false;  ///< It is in a loop that holds no other.
};

/// For each instruction. Loops come from the flow of control, so their order in the text does not matter.
std::vector<LoopPosition> find_loops(const Kernel& kernel);

}  // namespace gradplan::simulator
