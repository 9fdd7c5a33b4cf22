gradplan_library(gp_limits limits.cpp)
target_link_libraries(gp_limits PRIVATE Threads::Threads)

add_executable(gradplan-run batching.cpp feed.cpp inputs.cpp main.cpp profile.cpp progress.cpp results.cpp run.cpp
                            signals.cpp state_file.cpp stepper.cpp team.cpp walk.cpp)
target_compile_definitions(gradplan-run PRIVATE GRADPLAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradplan-run PRIVATE gp_runtime gp_limits CLI11::CLI11 nlohmann_json::nlohmann_json)
