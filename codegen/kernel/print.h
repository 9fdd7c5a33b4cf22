#pragma once

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen {

/// A kernel as text for people.
std::string print(const Program& program, const Kernel& kernel, const std::string& name);

}  // namespace gradplan::codegen
