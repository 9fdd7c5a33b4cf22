#pragma once

#include <string_view>

#include "codegen/llvm/backend.h"

namespace gradplan::codegen::cuda {

/// Its PTX runs on every later GPU too.
constexpr std::string_view kOldestArch = "sm_80";

struct Arch {
  std::string_view name;
  int64_t shared_bytes = 0;     ///< Of a multiprocessor, for all of its blocks.
  bool rounds_to_tf32 = false;  ///< In one instruction, with ties to even. Ties away from zero take three.
};

/// Throws UserError unless it is sm_80, sm_86, sm_89, sm_90, sm_100 or sm_120.
const Arch& arch_named(std::string_view name);

/// It writes the lowest PTX version that has the arch, so that the oldest drivers load it.
Backend make_backend(std::string_view arch);

}  // namespace gradplan::codegen::cuda
