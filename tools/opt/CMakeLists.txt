add_executable(gradplan-opt main.cpp)
target_link_libraries(gradplan-opt PRIVATE gp_driver CLI11::CLI11)
target_compile_options(gradplan-opt PRIVATE -O0)
