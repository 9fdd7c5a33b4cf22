gradplan_library(gp_ptx_interpreter
  fault.cpp
  instructions/async_copy.cpp
  instructions/atomic.cpp
  instructions/bits.cpp
  instructions/collective.cpp
  instructions/control.cpp
  instructions/conversion.cpp
  instructions/decoder.cpp
  instructions/float.cpp
  instructions/half_float.cpp
  instructions/integer.cpp
  instructions/matrix.cpp
  instructions/memory.cpp
  instructions/memory_access.cpp
  instructions/move.cpp
  instructions/vectorised.cpp
  interpreter/address_map.cpp
  interpreter/barriers.cpp
  interpreter/block.cpp
  interpreter/kernel_builder.cpp
  interpreter/launch.cpp
  interpreter/module.cpp
  interpreter/register_file.cpp
  interpreter/register_reuse.cpp
  interpreter/undefined_values.cpp
  interpreter/warp.cpp
  memory/access_history.cpp
  memory/device_memory.cpp
  memory/fence_order.cpp
  memory/shared_history.cpp
  ptx/lexer.cpp
  ptx/parser.cpp
  ptx/types.cpp)
target_link_libraries(gp_ptx_interpreter PUBLIC fmt::fmt)
# A warp's lanes run as the host's vectors. The tests need x86-64-v3 anyway, as every CPU plan does.
# With the generic tuning, g++ copies 16 bytes at a time, which stalls the 32-byte loads that follow.
set(vector_options -march=x86-64-v3 -mtune=skylake-avx512 -ftree-vectorize -fno-math-errno -fno-trapping-math)
# Each instruction must round by itself, and some do so in the host's other rounding modes.
target_compile_options(gp_ptx_interpreter PRIVATE ${vector_options} -ffp-contract=off -fno-semantic-interposition)
set_source_files_properties(instructions/conversion.cpp instructions/float.cpp instructions/half_float.cpp
  PROPERTIES COMPILE_OPTIONS -frounding-math)
# Products of tf32, bf16 or f16 values are exact, so fusing them changes only overflow and underflow.
set_source_files_properties(instructions/matrix.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast")
set_source_files_properties(instructions/memory.cpp instructions/vectorised.cpp PROPERTIES COMPILE_OPTIONS -O3)

# The stand-ins have names of their own, in a folder that no loader searches: only an explicit path finds them.
function(gradplan_stand_in name)
  add_library(${name} SHARED ${ARGN})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_include_directories(${name} SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(${name} PUBLIC fmt::fmt)
  # Like a real driver's, their state lasts as long as the process, and their calls stay inside them.
  target_link_options(${name} PRIVATE LINKER:-z,nodelete LINKER:-z,defs LINKER:-Bsymbolic-functions)
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator)
endfunction()

gradplan_stand_in(simulated_cuda
  driver/api_device.cpp
  driver/api_graph.cpp
  driver/api_memory.cpp
  driver/api_module.cpp
  driver/api_stream.cpp
  driver/api_symbols.cpp
  driver/context.cpp
  driver/driver.cpp
  driver/flaws.cpp
  driver/graph.cpp
  driver/pinned_memory.cpp
  driver/races.cpp
  driver/scheduler.cpp
  driver/settings.cpp
  driver/tenants.cpp)
target_link_libraries(simulated_cuda PRIVATE gp_ptx_interpreter Threads::Threads)

gradplan_stand_in(simulated_cublaslt
  cublaslt/api_descriptors.cpp
  cublaslt/api_matmul.cpp
  cublaslt/library.cpp
  cublaslt/product.cpp)
target_link_libraries(simulated_cublaslt PUBLIC simulated_cuda)
set_source_files_properties(cublaslt/product.cpp PROPERTIES COMPILE_OPTIONS "-O3;-march=x86-64-v3;-ffp-contract=fast")

# Everything that tools/simulate needs.
add_custom_target(simulator DEPENDS simulated_cuda simulated_cublaslt)

if(GRADPLAN_HAS_CUDNN)
  gradplan_stand_in(simulated_cudnn cudnn/api.cpp cudnn/convolution.cpp cudnn/descriptor.cpp cudnn/engines.cpp)
  target_include_directories(simulated_cudnn SYSTEM PUBLIC ${GRADPLAN_CUDNN_INCLUDE_DIR})
  target_link_libraries(simulated_cudnn PUBLIC simulated_cuda)
  set_source_files_properties(cudnn/convolution.cpp PROPERTIES COMPILE_OPTIONS "-O3;-march=x86-64-v3")

  add_executable(gradplan-check-cudnn cudnn/check_descriptors.cpp)
  target_include_directories(gradplan-check-cudnn SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(gradplan-check-cudnn PRIVATE GRADPLAN_CUDNN_MODULE="$<TARGET_FILE:gradplan_cudnn>")
  target_link_libraries(gradplan-check-cudnn PRIVATE gp_plan ${CMAKE_DL_LIBS})
  set_target_properties(gradplan-check-cudnn PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_dependencies(simulator simulated_cudnn gradplan_cudnn gradplan-check-cudnn)
endif()

# The runtime declares NCCL's interface itself. The stand-in is built against the real header, which checks that.
find_path(GRADPLAN_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(GRADPLAN_NCCL_INCLUDE_DIR)
  gradplan_stand_in(simulated_nccl nccl/api.cpp nccl/clique.cpp)
  target_include_directories(simulated_nccl SYSTEM PUBLIC ${GRADPLAN_NCCL_INCLUDE_DIR})
  target_link_libraries(simulated_nccl PUBLIC simulated_cuda)
  add_dependencies(simulator simulated_nccl)
endif()

add_subdirectory(sample)
