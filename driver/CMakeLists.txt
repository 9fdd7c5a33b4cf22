# Cached plans and kernels are keyed by all the code that made them.
set(compiler_sources)
foreach(folder support ir frontend/aten frontend/ops passes plan codegen driver)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cpp ${PROJECT_SOURCE_DIR}/${folder}/*.h
       ${PROJECT_SOURCE_DIR}/${folder}/*.fbs)
  list(APPEND compiler_sources ${found})
endforeach()
list(JOIN compiler_sources "\n" lines)
file(CONFIGURE OUTPUT compiler_sources.txt CONTENT "${lines}")
add_custom_command(OUTPUT source_hash.h
  COMMAND ${CMAKE_COMMAND} -DLIST=compiler_sources.txt -DOUTPUT=source_hash.h -P ${PROJECT_SOURCE_DIR}/cmake/SourceHash.cmake
  DEPENDS ${compiler_sources} ${CMAKE_CURRENT_BINARY_DIR}/compiler_sources.txt)

gradplan_library(gp_driver budget_search.cpp driver.cpp identity.cpp options.cpp placement_search.cpp ranges.cpp
                 release_memory.cpp
                 targets.cpp source_hash.h)
target_include_directories(gp_driver PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gp_driver PUBLIC gp_codegen PRIVATE gp_cpu gp_cuda gp_llvm nlohmann_json::nlohmann_json Threads::Threads)
