gradplan_library(gp_packing packing.cpp)
target_link_libraries(gp_packing PRIVATE gp_support)
