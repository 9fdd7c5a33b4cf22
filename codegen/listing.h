#pragma once

#include <string>

#include "codegen/plan_builder.h"

namespace gradplan::codegen {

enum class Listing : uint8_t {
  kernels,   ///< The scheduled kernel IR.
  llvm,      ///< LLVM IR, after clean-up.
  assembly,  ///< x86 assembly or PTX.
};

/// The builder's kernels as text, for people.
std::string listing(PlanBuilder& builder, const Target& target, Listing kind);

}  // namespace gradplan::codegen
