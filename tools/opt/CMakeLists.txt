add_executable(gradplan-opt main.cpp)
target_link_libraries(gradplan-opt PRIVATE gp_passes gp_support CLI11::CLI11)
target_compile_options(gradplan-opt PRIVATE -O0)
