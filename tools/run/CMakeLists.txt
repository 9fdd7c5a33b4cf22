gradplan_library(gp_limits limits.cpp)
target_link_libraries(gp_limits PRIVATE Threads::Threads)

add_executable(gradplan-run batch_cursor.cpp batching.cpp destinations.cpp divergence.cpp feed.cpp
                            hyperparameters.cpp inputs.cpp main.cpp profile.cpp progress.cpp ranges.cpp replica_group.cpp
                            results.cpp run.cpp run_record.cpp signals.cpp state_file.cpp state_names.cpp
                            stepper.cpp)
target_compile_definitions(gradplan-run PRIVATE GRADPLAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradplan-run PRIVATE gp_runtime gp_limits CLI11::CLI11 nlohmann_json::nlohmann_json)
