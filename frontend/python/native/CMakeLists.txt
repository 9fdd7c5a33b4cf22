add_library(gradplan_python MODULE api.cpp sizes.cpp)
target_link_libraries(gradplan_python PRIVATE gp_aten gp_driver gp_plan_report gp_runtime nlohmann_json::nlohmann_json)
target_compile_definitions(gradplan_python PRIVATE GRADPLAN_VERSION="${PROJECT_VERSION}")
target_link_options(gradplan_python PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--gc-sections,--as-needed,-z,defs)
set_target_properties(gradplan_python PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
