#pragma once

#include <string_view>

#include "simulator/ptx/syntax.h"

namespace gradplan::simulator::ptx {

/// Reads the PTX of LLVM and of nvcc. Throws a Fault that names the line of anything else.
Module parse(std::string_view text);

}  // namespace gradplan::simulator::ptx
