gradplan_library(gp_llvm
  backend.cpp
  division.cpp
  large_angles.cpp
  math.cpp
  point_emitter.cpp
  scalar_ops.cpp
  scatter_sort_emitter.cpp
  tile_emitter.cpp)
target_link_libraries(gp_llvm PUBLIC gp_kernel ${GRADPLAN_LLVM_LIBRARIES})
target_include_directories(gp_llvm SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
