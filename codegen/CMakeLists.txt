add_subdirectory(llvm)

# The kernel IR, its schedules and the memory plan, which need no LLVM.
gradplan_library(gp_kernel
  cpu/blocking.cpp
  cpu/operand_packing.cpp
  cpu/register_tile.cpp
  cpu/schedule.cpp
  cpu/skew_planes.cpp
  cuda/library_product.cpp
  cuda/schedule.cpp
  declare_arguments.cpp
  kernel/dependencies.cpp
  kernel/expr.cpp
  kernel/form_kernels.cpp
  kernel/index.cpp
  kernel/kernel.cpp
  kernel/loops.cpp
  kernel/lower.cpp
  kernel/merge_stages.cpp
  kernel/mix.cpp
  kernel/overwrite_operands.cpp
  kernel/print.cpp
  kernel/stage_builder.cpp
  kernel/tiling.cpp
  kernel/update_in_place.cpp
  kernel/walk.cpp
  memory_plan.cpp)
target_link_libraries(gp_kernel PUBLIC gp_passes PRIVATE gp_packing)

gradplan_library(gp_codegen
  budget.cpp
  compile.cpp
  cpu/emit.cpp
  cpu/emit_contraction.cpp
  cpu/emit_transposing.cpp
  cpu/emit_vectorized.cpp
  cpu/emit_walk.cpp
  cuda/emit.cpp
  cuda/emit_walk.cpp
  cuda/threads.cpp
  emit/division.cpp
  emit/point_emitter.cpp
  emit/scalar_ops.cpp
  emit/tile_emitter.cpp
  emit/walk_emitter.cpp)
target_link_libraries(gp_codegen PUBLIC gp_kernel gp_plan PRIVATE gp_llvm)
