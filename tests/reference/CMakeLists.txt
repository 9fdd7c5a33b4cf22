add_executable(gradplan-reference main.cpp)
target_link_libraries(gradplan-reference PRIVATE gp_io gp_json_frontend gp_passes CLI11::CLI11)
set_target_properties(gradplan-reference PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
