#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "codegen/llvm/backend.h"

namespace gradplan::codegen::cpu {

struct Arch {
  std::string name;
  int64_t vector_bytes;
  int64_t vector_registers;
  std::vector<std::string> added_features;  ///< Beyond those of the arch before it.
};

/// x86-64-v3 (AVX2) or x86-64-v4 (AVX-512). Throws UserError for any other.
const Arch& find_arch(std::string_view name);
/// The best that this machine runs. Throws UserError if it runs none.
std::string host_arch();
/// What the arch's code may use, as __builtin_cpu_supports spells it.
std::vector<std::string> features_of(const Arch& arch);

Backend make_backend(std::string_view arch);

}  // namespace gradplan::codegen::cpu
