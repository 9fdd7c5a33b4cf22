#pragma once

namespace gradplan::driver {

/// Gives the system what compiling has left resident: the heap's free pages, and LLVM's code. For a process
/// that goes on to run its plan. A later compilation maps them again.
void release_compiler_memory();

}  // namespace gradplan::driver
