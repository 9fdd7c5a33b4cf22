add_executable(gradplan buffer_table.cpp commands.cpp doctor.cpp main.cpp pack.cpp trial_step.cpp)
target_compile_definitions(gradplan PRIVATE GRADPLAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradplan PRIVATE gp_driver gp_json_frontend gp_packing gp_plan_report gp_runtime CLI11::CLI11)
# The option parser is mostly templates that run once.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
