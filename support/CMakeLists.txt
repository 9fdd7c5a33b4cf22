gradplan_library(gp_support compile_monitor.cpp error.cpp failed_condition.cpp state.cpp suggest.cpp tensor_type.cpp)
target_link_libraries(gp_support PUBLIC fmt::fmt)
