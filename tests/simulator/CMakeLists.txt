gradplan_library(gp_ptx_interpreter
  fault.cpp
  instructions/bits.cpp
  instructions/collective.cpp
  instructions/control.cpp
  instructions/conversion.cpp
  instructions/decoder.cpp
  instructions/float.cpp
  instructions/integer.cpp
  instructions/memory.cpp
  instructions/memory_access.cpp
  instructions/move.cpp
  interpreter/address_map.cpp
  interpreter/block.cpp
  interpreter/kernel_builder.cpp
  interpreter/launch.cpp
  interpreter/module.cpp
  interpreter/register_file.cpp
  interpreter/warp.cpp
  memory/access_history.cpp
  memory/device_memory.cpp
  ptx/lexer.cpp
  ptx/parser.cpp
  ptx/types.cpp)
target_link_libraries(gp_ptx_interpreter PUBLIC fmt::fmt)
# Instructions run in the host's rounding modes, and each must round by itself.
target_compile_options(gp_ptx_interpreter PRIVATE -frounding-math -ffp-contract=off -fno-semantic-interposition)

# The stand-ins have names of their own, in a folder that no loader searches: only an explicit path finds them.
function(gradplan_stand_in name)
  add_library(${name} SHARED ${ARGN})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_include_directories(${name} SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(${name} PUBLIC fmt::fmt)
  # Like a real driver's, their state lasts as long as the process, and their calls stay inside them.
  target_link_options(${name} PRIVATE LINKER:-z,nodelete LINKER:-z,defs LINKER:-Bsymbolic-functions)
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/simulator)
endfunction()

gradplan_stand_in(simulated_cuda
  driver/api_device.cpp
  driver/api_memory.cpp
  driver/api_module.cpp
  driver/api_stream.cpp
  driver/api_symbols.cpp
  driver/context.cpp
  driver/driver.cpp
  driver/pinned_memory.cpp
  driver/settings.cpp
  driver/stream.cpp)
target_link_libraries(simulated_cuda PRIVATE gp_ptx_interpreter Threads::Threads)

gradplan_stand_in(simulated_cublaslt
  cublaslt/api_descriptors.cpp
  cublaslt/api_matmul.cpp
  cublaslt/library.cpp
  cublaslt/product.cpp)
target_link_libraries(simulated_cublaslt PUBLIC simulated_cuda)

# Everything that tools/simulate needs.
add_custom_target(simulator DEPENDS simulated_cuda simulated_cublaslt)

add_subdirectory(tests)
