gradplan_library(gp_hand_made_plans hand_made.cpp)
target_compile_options(gp_hand_made_plans PRIVATE -O0)
target_link_libraries(gp_hand_made_plans PUBLIC gp_runtime GTest::gtest)

gradplan_unit_test(runtime_test SOURCES cpu_test.cpp instance_test.cpp io_test.cpp plan_test.cpp
                   LIBRARIES gp_hand_made_plans gp_plan_report nlohmann_json::nlohmann_json)
gradplan_unit_test(runtime_allocation_test SOURCES allocation_test.cpp LIBRARIES gp_hand_made_plans)

if(CUDAToolkit_FOUND)
  gradplan_unit_test(runtime_cuda_test SOURCES cuda_test.cpp LIBRARIES gp_hand_made_plans)
  # A sanitized build borrows the stand-ins of the ordinary one, which saves minutes.
  set(driver ${GRADPLAN_SIMULATOR_DIR}/libsimulated_cuda.so)
  if(NOT GRADPLAN_SIMULATOR_DIR)
    set(driver simulated_cuda)
    set(GRADPLAN_SIMULATOR_DIR $<TARGET_FILE_DIR:simulated_cuda>)
    add_dependencies(runtime_cuda_test simulator)
  endif()
  target_include_directories(runtime_cuda_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(runtime_cuda_test PRIVATE nlohmann_json::nlohmann_json ${driver})
  target_compile_definitions(runtime_cuda_test PRIVATE
    COUNTING_PTX="${CMAKE_CURRENT_SOURCE_DIR}/counting.ptx"
    SIMULATED_DRIVER="${GRADPLAN_SIMULATOR_DIR}/libsimulated_cuda.so"
    SIMULATED_CUBLASLT="${GRADPLAN_SIMULATOR_DIR}/libsimulated_cublaslt.so")
endif()
gradplan_unit_test(units_test SOURCES units_test.cpp LIBRARIES gp_support)

gradplan_unit_test(c_api_test SOURCES c_api_test.cpp LIBRARIES gradplan_c gp_hand_made_plans GTest::gmock)

# What `tools/test sanitizers` builds and runs. None of them may need the compiler or replace operator new.
add_custom_target(sanitized_tests)
foreach(test runtime_test runtime_cuda_test units_test c_api_test)
  if(TARGET ${test})
    add_dependencies(sanitized_tests ${test})
    set_tests_properties(${test} PROPERTIES LABELS sanitized)
  endif()
endforeach()

# The example is built here too, so that it is linted.
add_library(c_example OBJECT ${PROJECT_SOURCE_DIR}/examples/c/train.c)
target_include_directories(c_example PRIVATE ${PROJECT_SOURCE_DIR}/runtime/c)
