gradplan_library(gp_cpu
  archs.cpp
  blocking.cpp
  code_blob.cpp
  emit.cpp
  emit_contraction.cpp
  emit_scatter_sort.cpp
  emit_transposing.cpp
  emit_vectorized.cpp
  join_functions.cpp
  loops.cpp
  opaque_masks.cpp
  operand_packing.cpp
  register_tile.cpp
  schedule.cpp
  skew_planes.cpp
  target.cpp)
target_link_libraries(gp_cpu PUBLIC gp_codegen PRIVATE gp_llvm)
