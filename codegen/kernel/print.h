#pragma once

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen {

/// A kernel as text for people.
std::string print(const Program& program, const Kernel& kernel, const std::string& name);

/// The same with nothing that varies between uses of one piece of code: equal text means equal machine code.
std::string code_identity(const Program& program, const Kernel& kernel);

}  // namespace gradplan::codegen
