#pragma once

#include <string>

namespace gradplan::python {

/// The linker's hashes of this library and of the LLVM that it uses. They are read from memory, so a file
/// that is rebuilt while a process runs cannot lend its identity to the older code.
std::string build_identity();

}  // namespace gradplan::python
