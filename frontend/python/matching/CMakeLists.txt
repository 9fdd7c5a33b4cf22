add_library(gradplan_matching MODULE call.cpp keys.cpp module.cpp)
target_include_directories(gradplan_matching PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(gradplan_matching PRIVATE Python::Module)
# Python's stable interface, so that one build serves every Python from 3.10 on.
target_compile_definitions(gradplan_matching PRIVATE Py_LIMITED_API=0x030A0000)
target_link_options(gradplan_matching PRIVATE LINKER:--gc-sections,--as-needed,--exclude-libs,ALL)
set_target_properties(gradplan_matching PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_dependencies(gradplan_python gradplan_matching)
