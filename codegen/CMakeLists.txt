add_subdirectory(llvm)

# The kernel IR, its schedules and the memory plan, which need no LLVM.
gradplan_library(gp_kernel
  collective_plan.cpp
  cpu/blocking.cpp
  cpu/operand_packing.cpp
  cpu/register_tile.cpp
  cpu/schedule.cpp
  cpu/skew_planes.cpp
  cuda/alignment.cpp
  cuda/attention.cpp
  cuda/bank_conflicts.cpp
  cuda/block_product.cpp
  cuda/block_stages.cpp
  cuda/library_product.cpp
  cuda/pad_rows.cpp
  cuda/schedule.cpp
  cuda/share_launches.cpp
  cuda/small_loops.cpp
  cuda/split_terms.cpp
  cuda/thread_map.cpp
  cuda/transposes.cpp
  cuda/warp_cost.cpp
  declare_arguments.cpp
  kernel/attention_stage.cpp
  kernel/collective_stage.cpp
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
  kernel/reorder.cpp
  kernel/stage_builder.cpp
  kernel/tiling.cpp
  kernel/update_in_place.cpp
  kernel/walk.cpp
  memory_plan.cpp)
target_link_libraries(gp_kernel PUBLIC gp_passes PRIVATE gp_packing)

gradplan_library(gp_streams
  cuda/streams/assign.cpp
  cuda/streams/elbow_room.cpp
  cuda/streams/hazards.cpp
  cuda/streams/plan_streams.cpp
  cuda/streams/tasks.cpp)
target_link_libraries(gp_streams PUBLIC gp_plan PRIVATE gp_kernel gp_packing)

gradplan_library(gp_codegen
  budget.cpp
  compile.cpp
  cpu/emit.cpp
  cpu/emit_contraction.cpp
  cpu/emit_transposing.cpp
  cpu/emit_vectorized.cpp
  cpu/emit_walk.cpp
  cuda/emit.cpp
  cuda/emit_attention.cpp
  cuda/emit_points.cpp
  cuda/emit_product.cpp
  cuda/emit_walk.cpp
  cuda/shared_tile.cpp
  cuda/threads.cpp
  cuda/warp_product.cpp
  llvm/division.cpp
  llvm/point_emitter.cpp
  llvm/scalar_ops.cpp
  llvm/tile_emitter.cpp
  llvm/walk_emitter.cpp)
target_link_libraries(gp_codegen PUBLIC gp_kernel gp_plan PRIVATE gp_llvm gp_streams)
