gradplan_library(gp_llvm backend.cpp code_blob.cpp large_angles.cpp math.cpp opaque_masks.cpp)
target_include_directories(gp_llvm SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
target_link_libraries(gp_llvm PUBLIC gp_support ${GRADPLAN_LLVM_LIBRARIES})
