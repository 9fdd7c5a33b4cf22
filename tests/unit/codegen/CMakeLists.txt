gradplan_unit_test(llvm_test SOURCES backend_test.cpp math_test.cpp LIBRARIES gp_cpu gp_cuda gp_llvm GTest::gmock)
target_compile_definitions(llvm_test PRIVATE
  GRADPLAN_PTXAS="$<$<BOOL:${CUDAToolkit_FOUND}>:${GRADPLAN_PTXAS_PROGRAM}>")

# Compiles programs in process, runs them, and compares them with the interpreter.
gradplan_library(gp_differential differential.cpp host_run.cpp reference.cpp)
target_compile_options(gp_differential PRIVATE -O1)
target_link_libraries(gp_differential PUBLIC gp_driver gp_runtime GTest::gtest)
if(CUDAToolkit_FOUND)
  add_dependencies(gp_differential simulator)
  target_compile_definitions(gp_differential PUBLIC
    SIMULATED_DRIVER="$<TARGET_FILE:simulated_cuda>"
    SIMULATED_CUBLASLT="$<TARGET_FILE:simulated_cublaslt>"
    SIMULATED_CUDNN="$<TARGET_FILE_DIR:simulated_cuda>/libsimulated_cudnn.so")
endif()

gradplan_unit_test(random_program_test
                   SOURCES identity_test.cpp random_program.cpp random_program_test.cpp shrink.cpp value_generator.cpp
                           value_generator_indexing.cpp value_generator_regions.cpp value_generator_shapes.cpp
                           varying_program.cpp
                   LIBRARIES gp_differential GTest::gmock)
gradplan_unit_test(schedule_test SOURCES schedule_test.cpp LIBRARIES gp_differential)
if(CUDAToolkit_FOUND)
  gradplan_unit_test(cuda_kernels_test SOURCES cuda_kernels_test.cpp cuda_large_test.cpp cuda_traffic_test.cpp
                     LIBRARIES gp_differential gp_sample)
endif()
gradplan_unit_test(driver_test SOURCES code_cache_test.cpp options_test.cpp LIBRARIES gp_differential GTest::gmock)
gradplan_unit_test(index_test SOURCES index_test.cpp LIBRARIES gp_kernel)
gradplan_unit_test(extremes_test SOURCES extremes_test.cpp LIBRARIES gp_differential GTest::gmock)
gradplan_unit_test(verifier_test SOURCES copies_test.cpp verifier_test.cpp LIBRARIES gp_differential GTest::gmock)
gradplan_unit_test(pauses_test SOURCES pauses_test.cpp LIBRARIES gp_differential GTest::gmock)
gradplan_unit_test(replicas_test SOURCES replicas_test.cpp LIBRARIES gp_differential GTest::gmock)
gradplan_unit_test(rewrites_test SOURCES budget_test.cpp winograd_test.cpp LIBRARIES gp_differential)
gradplan_unit_test(streams_test SOURCES streams_test.cpp LIBRARIES gp_differential GTest::gmock)
