add_custom_command(
  OUTPUT plan_generated.h
  COMMAND flatbuffers::flatc --cpp -o ${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/plan.fbs
  DEPENDS plan.fbs)

gradplan_library(gp_plan
  collectives.cpp
  launches.cpp
  memory_use.cpp
  pauses.cpp
  peak.cpp
  plan_file.cpp
  ranges.cpp
  savings.cpp
  tables.cpp
  validate.cpp
  verify.cpp
  verify_collectives.cpp
  verify_copies.cpp
  verify_memory.cpp
  verify_pauses.cpp
  verify_streams.cpp
  verify_values.cpp
  plan_generated.h)
# The parts of FlatBuffers that we use are all in its headers.
target_include_directories(gp_plan SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}
                           $<TARGET_PROPERTY:flatbuffers::flatbuffers,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(gp_plan PUBLIC gp_support)

add_subdirectory(report)
