add_library(gradplan_cudnn MODULE session.cpp)
target_include_directories(gradplan_cudnn PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(gradplan_cudnn SYSTEM PRIVATE
  ${GRADPLAN_CUDNN_FRONTEND_INCLUDE_DIR} ${GRADPLAN_CUDNN_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(gradplan_cudnn PRIVATE NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING CUDNN_FRONTEND_SKIP_JSON_LIB)
# It runs only while a step is prepared, and optimising it would double the time that it takes to compile.
target_compile_options(gradplan_cudnn PRIVATE -O0 -ffunction-sections -fdata-sections)
target_link_libraries(gradplan_cudnn PRIVATE fmt::fmt-header-only ${CMAKE_DL_LIBS})
target_link_options(gradplan_cudnn PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--gc-sections,--as-needed,--strip-all)
set_target_properties(gradplan_cudnn PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
