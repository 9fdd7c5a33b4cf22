#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "codegen/llvm/backend.h"

namespace gradplan::codegen::cpu {

struct Arch {
  std::string name;
  std::string level;  ///< The one of x86-64's levels that it builds on.
  int64_t vector_bytes;
  int64_t vector_registers;
  std::vector<std::string> added_features;  ///< Beyond those of the arch before it.
  bool has_bf16_dot = false;
};

/// x86-64-v3 (AVX2), x86-64-v4 (AVX-512) or x86-64-v4-bf16. Throws UserError for any other.
const Arch& find_arch(std::string_view name);
/// The fastest on this machine. Throws UserError if it runs none.
std::string host_arch();
/// What the arch's code may use, as __builtin_cpu_supports spells it.
std::vector<std::string> features_of(const Arch& arch);

Backend make_backend(std::string_view arch);

}  // namespace gradplan::codegen::cpu
