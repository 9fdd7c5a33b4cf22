#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

#include "ir/ir.h"
#include "passes/target_traits.h"
#include "plan/plan.h"
#include "support/precision.h"

namespace gradplan::codegen {

struct Options {
  plan::Target target = plan::Target::cpu;
  std::string arch;  ///< Empty means this machine's for the CPU, and sm_80 for CUDA.
  int64_t max_threads = 1;
  std::optional<int64_t> memory_budget;  ///< Bounds plan::peak_bytes().
  /// For state that is not row-major: its axes in memory, from the outermost to the innermost.
  std::map<std::string, ir::Ints> state_layouts;
  /// For tests: uses Winograd, chunking and recomputation wherever they are possible, whatever they cost, and
  /// schedules for a GPU so small that small programs get the kernels of large ones.
  bool forces_rewrites = false;
  int64_t replicas = 1;           ///< How many processes train together, each on a batch of its own.
  bool shards_optimizer = false;  ///< Each of them keeps only its part of the optimizer's state.
  bool checks_finite = false;     ///< A loss or a gradient that is infinite or NaN fails the call.
  bool traces_nan = false;  ///< So does a NaN in an output or the state, and the error names its origin.
  int64_t streams = 4;      ///< CUDA: the most that a step may use.
  Precisions precision;
  /// For tests: the rows, columns and terms of every generated CUDA product's tiles.
  std::optional<std::array<int64_t, 3>> product_shape;
};

/// The arch that the options stand for on this machine. Throws UserError for an unknown one.
std::string arch_of(const Options& options);

const passes::TargetTraits& traits_of(plan::Target target);

/// The plan for a module that optimize() gave for the same options. Equal modules and options give equal
/// plans. Throws UserError.
plan::Plan compile(const ir::Module& module, const Options& options);

/// The same with no code and on one stream, which is enough to tell the least memory that it needs, and far
/// quicker.
plan::Plan plan_without_code(const ir::Module& module, const Options& options);

/// What compile() passes through on its way.
enum class Listing : uint8_t {
  kernels,   ///< The scheduled kernel IR.
  llvm,      ///< LLVM IR, after clean-up.
  assembly,  ///< x86 assembly or PTX.
};
std::string listing(const ir::Module& module, const Options& options, Listing kind);

}  // namespace gradplan::codegen
