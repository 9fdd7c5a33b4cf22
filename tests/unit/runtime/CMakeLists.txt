gradplan_library(gp_hand_made_plans hand_made.cpp)
target_compile_options(gp_hand_made_plans PRIVATE -O0)
target_link_libraries(gp_hand_made_plans PUBLIC gp_runtime GTest::gtest)

gradplan_unit_test(runtime_test SOURCES cpu_test.cpp instance_test.cpp io_test.cpp plan_test.cpp
                   LIBRARIES gp_hand_made_plans nlohmann_json::nlohmann_json)
gradplan_unit_test(runtime_allocation_test SOURCES allocation_test.cpp LIBRARIES gp_hand_made_plans)

if(CUDAToolkit_FOUND)
  gradplan_unit_test(runtime_cuda_test SOURCES cuda_test.cpp LIBRARIES gp_hand_made_plans)
  add_dependencies(runtime_cuda_test simulator)
  target_compile_definitions(runtime_cuda_test PRIVATE
    COUNTING_PTX="${CMAKE_CURRENT_SOURCE_DIR}/counting.ptx"
    SIMULATED_DRIVER="$<TARGET_FILE:simulated_cuda>"
    SIMULATED_CUBLASLT="$<TARGET_FILE:simulated_cublaslt>")
endif()
gradplan_unit_test(units_test SOURCES units_test.cpp LIBRARIES gp_base)

gradplan_unit_test(c_api_test SOURCES c_api_test.cpp LIBRARIES gradplan_c gp_codegen GTest::gmock)

# The example is built here too, so that it is linted.
add_library(c_example OBJECT ${PROJECT_SOURCE_DIR}/examples/c/train.c)
target_include_directories(c_example PRIVATE ${PROJECT_SOURCE_DIR}/runtime/c)
