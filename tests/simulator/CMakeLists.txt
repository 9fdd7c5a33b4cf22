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
  SOURCES compiled_kernels_test.cpp faults_test.cpp instructions_test.cpp ordering_test.cpp sample_test.cpp ${ptx_files}
  LIBRARIES gp_sample)
target_compile_definitions(ptx_interpreter_test PRIVATE PTX_DIRECTORY="${CMAKE_CURRENT_BINARY_DIR}")

# tools/setup puts CUTLASS's headers in the Python environment's folder.
find_path(CUTLASS_INCLUDE_DIR cutlass/cutlass.h HINTS ${PROJECT_SOURCE_DIR}/.venv/cutlass/cutlass_library/source/include)
if(CUTLASS_INCLUDE_DIR)
  add_custom_command(OUTPUT cutlass.ptx
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ptx -arch=sm_80 -std=c++17 --expt-relaxed-constexpr -DNDEBUG -w
            -I${CUTLASS_INCLUDE_DIR} ${kernels}/cutlass.cu -o cutlass.ptx
    DEPENDS ${kernels}/cutlass.cu
    VERBATIM)
  target_sources(ptx_interpreter_test PRIVATE cutlass_test.cpp cutlass.ptx)
elseif(GRADPLAN_REQUIRE_CUDA)
  message(FATAL_ERROR "CUTLASS's headers were not found, and GRADPLAN_REQUIRE_CUDA is on; run tools/setup")
else()
  message(NOTICE "No CUTLASS found: the simulator's tensor-core instructions are not tested against it")
endif()

add_executable(careless_program careless_program.cpp)
target_include_directories(careless_program SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(careless_program PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(careless_program PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

gradplan_unit_test(simulated_gpu_test
  SOURCES cublaslt_test.cpp driver_test.cpp simulate_test.cpp streams_test.cpp
  LIBRARIES simulated_cublaslt ${CMAKE_DL_LIBS})
add_dependencies(simulated_gpu_test careless_program)
target_compile_definitions(simulated_gpu_test PRIVATE
  BUILD_DIRECTORY="${PROJECT_BINARY_DIR}"
  CARELESS_PROGRAM="$<TARGET_FILE:careless_program>"
  SIMULATE="${PROJECT_SOURCE_DIR}/tools/simulate")

if(TARGET simulated_nccl)
  gradplan_unit_test(simulated_nccl_test SOURCES nccl_test.cpp LIBRARIES simulated_nccl)
endif()
