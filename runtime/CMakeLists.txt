add_subdirectory(base)
add_subdirectory(io)
add_subdirectory(plan)

gradplan_library(gp_cores cpu/cores.cpp)
