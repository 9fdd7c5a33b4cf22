gradplan_library(gp_sample banks.cpp choice.cpp counters.cpp loops.cpp sparse_launch.cpp)
target_link_libraries(gp_sample PUBLIC gp_ptx_interpreter gp_plan)
target_compile_options(gp_sample PRIVATE ${vector_options})

add_executable(gradplan-sample main.cpp report.cpp)
target_link_libraries(gradplan-sample PRIVATE gp_sample CLI11::CLI11 nlohmann_json::nlohmann_json)
# Neither the command line nor the report takes time to run.
target_compile_options(gradplan-sample PRIVATE -O0)
set_target_properties(gradplan-sample PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
