#pragma once

#include "codegen/cpu/loops.h"
#include "codegen/cpu/machine.h"

/// The CPU's code for each kind of stage.
namespace gradplan::codegen::cpu {

/// The first `lanes` lanes of a vector or scalar, with poison for those that it lacks.
llvm::Value* resized(llvm::IRBuilderBase& builder, llvm::Value* value, int64_t lanes);

/// A contraction with a register tile and packed operands.
void emit_contraction(TileContext& context, const Stage& stage, const Machine& machine);

/// A light map that reads along one axis and writes along another, as transposes of blocks of registers.
/// Returns false, and emits nothing, for any other stage.
bool emit_transposing(TileContext& context, const Stage& stage, std::vector<Loop> loops,
                      const Machine& machine);

/// Any map or reduction, in vectors along the loop that makes it cheapest.
void emit_vectorized(TileContext& context, const Stage& stage, const std::vector<Loop>& loops,
                     const Machine& machine);

/// It covers `extents` positions of each axis. Terms are tested, and rows updated, a vector at a time.
void emit_scatter_or_sort(TileContext& context, const Stage& stage, const ir::Ints& extents,
                          const Machine& machine);

}  // namespace gradplan::codegen::cpu
