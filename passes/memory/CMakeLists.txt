gradplan_library(gp_packing greedy_packing.cpp packing.cpp packing_problem.cpp skyline_search.cpp)
target_link_libraries(gp_packing PRIVATE gp_support)
