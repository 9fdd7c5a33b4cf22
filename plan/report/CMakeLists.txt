foreach(part html css js)
  file(READ page.${part} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.${part})
endforeach()
configure_file(page_parts.h.in page_parts.h @ONLY)

gradplan_library(gp_plan_report by_line.cpp json.cpp page.cpp text.cpp totals.cpp)
target_include_directories(gp_plan_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gp_plan_report PUBLIC gp_plan PRIVATE nlohmann_json::nlohmann_json)
