#pragma once

#include <string>

namespace gradplan::driver {

/// Differs between any two compilers whose plans may differ: it covers our sources and LLVM's version.
std::string compiler_identity();

}  // namespace gradplan::driver
