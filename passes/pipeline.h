#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "ir/ir.h"
#include "passes/settings.h"

namespace gradplan::passes {

struct Pass {
  std::string_view name;
  std::string_view summary;
  void (*run)(ir::Function&, const Settings&);
  /// In place of `run`, for a pass that needs the module's state.
  void (*run_on_module)(ir::Module&, const Settings&) = nullptr;
};

/// A run of passes. The search for a memory budget repeats the later phases with more effort.
struct Phase {
  std::string_view name;
  std::span<const Pass> passes;
};

extern const Phase kLoweringPhase;  ///< To primitives, with the derivatives, in one transaction.
extern const Phase kFusionPhase;    ///< To the values that are stored, with their types and layouts.
extern const Phase kOrderingPhase;  ///< To the order in which they are computed.

/// The passes of all phases, from a frontend's IR to the fused IR that code generation takes.
std::vector<Pass> pipeline();

/// Runs one pass on every function, and verifies the result.
void run_pass(const Pass& pass, ir::Module& module, const Settings& settings);
/// Verifies nothing. The builder has validated each op, and to verify after each pass would double the time.
void run_phase(const Phase& phase, ir::Module& module, const Settings& settings);
/// Throws InternalError, which blames `maker`, if the module is not valid.
void verify_result(std::string_view maker, const ir::Module& module);
/// Runs every phase, and verifies the last result.
void run_pipeline(ir::Module& module, const Settings& settings);
/// Runs the pipeline up to and including the pass named `last`, and verifies each result.
void run_through(std::string_view last, ir::Module& module, const Settings& settings);

}  // namespace gradplan::passes
