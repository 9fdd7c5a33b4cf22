set(kernels ${CMAKE_CURRENT_SOURCE_DIR}/kernels)

set(ptx_files toolkit.ptx)
add_custom_command(OUTPUT toolkit.ptx
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ptx -arch=sm_80 -std=c++17 ${kernels}/toolkit.cu -o toolkit.ptx
  DEPENDS ${kernels}/toolkit.cu
  VERBATIM)

find_program(GRADPLAN_CLANG clang PATHS ${LLVM_TOOLS_BINARY_DIR} NO_DEFAULT_PATH REQUIRED)
foreach(target sm_80 sm_90)
  list(APPEND ptx_files scalar_code_${target}.ptx)
  add_custom_command(OUTPUT scalar_code_${target}.ptx
    COMMAND ${GRADPLAN_CLANG} --target=nvptx64-nvidia-cuda -march=${target} -x c++ -std=c++20 -O2 -S -w
            -ffp-contract=off -fno-math-errno -I${PROJECT_SOURCE_DIR} ${kernels}/scalar_code.cu
            -o scalar_code_${target}.ptx
    DEPENDS ${kernels}/scalar_code.cu ${kernels}/scalar_code.h
    VERBATIM)
endforeach()

gradplan_unit_test(ptx_interpreter_test
  SOURCES compiled_kernels_test.cpp faults_test.cpp instructions_test.cpp ${ptx_files}
  LIBRARIES gp_ptx_interpreter)
target_compile_definitions(ptx_interpreter_test PRIVATE PTX_DIRECTORY="${CMAKE_CURRENT_BINARY_DIR}")

add_executable(careless_program careless_program.cpp)
target_include_directories(careless_program SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(careless_program PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(careless_program PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

gradplan_unit_test(simulated_gpu_test
  SOURCES cublaslt_test.cpp driver_test.cpp simulate_test.cpp
  LIBRARIES simulated_cublaslt ${CMAKE_DL_LIBS})
add_dependencies(simulated_gpu_test careless_program)
target_compile_definitions(simulated_gpu_test PRIVATE
  BUILD_DIRECTORY="${PROJECT_BINARY_DIR}"
  CARELESS_PROGRAM="$<TARGET_FILE:careless_program>"
  SIMULATE="${PROJECT_SOURCE_DIR}/tools/simulate")
