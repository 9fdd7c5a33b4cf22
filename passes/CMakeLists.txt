add_subdirectory(memory)

gradplan_library(gp_passes
  pipeline.cpp
  autodiff/differentiate.cpp
  autodiff/region_rules.cpp
  fusion/fuse.cpp
  fusion/split_reductions.cpp
  fusion/split_sorts.cpp
  fusion/storage.cpp
  layout/choose_layouts.cpp
  lower/commit.cpp
  lower/control_flow.cpp
  lower/lower.cpp
  lower/strided_convolution.cpp
  simplify/elementwise_rules.cpp
  simplify/indexing_rules.cpp
  simplify/linear_rules.cpp
  simplify/prune_scans.cpp
  simplify/simplify.cpp)
target_link_libraries(gp_passes PUBLIC gp_ir)
