#pragma once

#include <span>
#include <string_view>

#include "ir/ir.h"
#include "passes/target_traits.h"

namespace gradplan::passes {

struct Pass {
  std::string_view name;
  std::string_view summary;
  void (*run)(ir::Function&, const TargetTraits&);
};

/// The passes from a frontend's IR to the fused IR that code generation takes, in order.
std::span<const Pass> pipeline();

/// Runs one pass on every function, and verifies the result.
void run_pass(const Pass& pass, ir::Module& module, const TargetTraits& traits);

/// Runs the pipeline up to and including the pass named `last`, or all of it.
void run_pipeline(ir::Module& module, const TargetTraits& traits, std::string_view last = {});

}  // namespace gradplan::passes
