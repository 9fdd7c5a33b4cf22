add_subdirectory(kernel)
add_subdirectory(llvm)
add_subdirectory(cpu)
add_subdirectory(cuda)

# From fused IR to a plan, for any Target.
gradplan_library(gp_codegen
  code_cache.cpp
  collective_plan.cpp
  cost_overrides.cpp
  declare_arguments.cpp
  estimate.cpp
  generate_code.cpp
  hazards.cpp
  host_plan.cpp
  listing.cpp
  memory_plan.cpp
  plan_builder.cpp)
target_link_libraries(gp_codegen PUBLIC gp_kernel gp_plan PRIVATE gp_llvm gp_packing)
