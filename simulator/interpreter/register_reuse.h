#pragma once

#include "simulator/interpreter/kernel.h"

namespace gradplan::simulator {

/// Renumbers the registers. Compilers name a new one for almost every result, which would make a warp's
/// registers outgrow the host's cache. Those that live only between two labels come to share a few.
void reuse_registers(Kernel& kernel);

}  // namespace gradplan::simulator
