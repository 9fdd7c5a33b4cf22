#pragma once

#include <cstdint>
#include <vector>

#include "simulator/sample/sparse_launch.h"

namespace gradplan::simulator {

/// The first block, the last and `seeded` others, in order. One launch can do several jobs, each in a range
/// of its blocks. So wherever two chosen blocks begin with different code, the two at the boundary join them.
/// Finding those runs the beginnings of blocks of `launch`.
std::vector<uint64_t> choose_blocks(SparseLaunch& launch, uint64_t seeded, uint64_t seed);

}  // namespace gradplan::simulator
