#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gradplan::codegen::cpu {

/// Machine code and its constants. It runs from any page-aligned, read-only mapping, with no loader, and
/// refers to nothing outside itself.
struct CodeBlob {
  std::vector<std::byte> bytes;
  std::map<std::string, int64_t> offsets;  ///< Where each function starts.
};

/// Links one x86-64 ELF object into a blob. Throws InternalError if the object has an undefined symbol,
/// writable data, or a relocation that depends on the load address.
CodeBlob link_blob(std::string_view object);

}  // namespace gradplan::codegen::cpu
