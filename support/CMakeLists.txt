gradplan_library(gp_support
  cache_folder.cpp
  compile_monitor.cpp
  error.cpp
  failed_condition.cpp
  file.cpp
  formula.cpp
  hash.cpp
  pages.cpp
  shared_bytes.cpp
  state.cpp
  strides.cpp
  suggest.cpp
  tensor_type.cpp
  units.cpp)
target_include_directories(gp_support SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(gp_support PUBLIC fmt::fmt)
