#pragma once

#include <string_view>

namespace gradplan {

/// Whether this CPU and its operating system support an instruction set, named as LLVM and GCC name it.
/// An unknown name is unsupported. In the library gp_cores.
bool cpu_supports(std::string_view feature);

}  // namespace gradplan
