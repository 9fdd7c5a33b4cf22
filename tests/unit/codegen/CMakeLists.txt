gradplan_unit_test(llvm_test SOURCES backend_test.cpp math_test.cpp LIBRARIES gp_llvm GTest::gmock)
target_compile_definitions(llvm_test PRIVATE
  GRADPLAN_PTXAS="$<$<BOOL:${CUDAToolkit_FOUND}>:${CUDAToolkit_BIN_DIR}/ptxas>")
