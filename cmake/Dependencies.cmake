find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(FlatBuffers 2 REQUIRED CONFIG)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_package(LLVM 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22)
# The scripts take clang, lit and the linters from here.
file(CREATE_LINK ${LLVM_TOOLS_BINARY_DIR} ${PROJECT_BINARY_DIR}/llvm SYMBOLIC)

# The shared library links much faster, but a wheel must run where there is no LLVM.
if(SKBUILD)
  llvm_map_components_to_libnames(GRADPLAN_LLVM_LIBRARIES core object passes nvptxcodegen x86asmparser x86codegen)
else()
  set(GRADPLAN_LLVM_LIBRARIES LLVM)
endif()

# The programs do without it.
if(SKBUILD OR GRADPLAN_BUILD_TESTS)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

# Only the toolkit's headers are needed: the driver and cuBLASLt are loaded at run time.
find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND)
  message(STATUS "CUDA toolkit ${CUDAToolkit_VERSION}: building the CUDA runtime")
  # The tests assemble with it. conda keeps it apart from the rest of the toolkit.
  find_program(GRADPLAN_PTXAS_PROGRAM ptxas HINTS ${CUDAToolkit_BIN_DIR})
elseif(GRADPLAN_REQUIRE_CUDA)
  message(FATAL_ERROR "The CUDA toolkit (12 or newer) was not found, and GRADPLAN_REQUIRE_CUDA is on")
else()
  message(NOTICE "No CUDA toolkit found: this build runs plans on the CPU only")
endif()

# cuDNN is loaded at run time too. Its headers come with the toolkit or PyTorch, and its frontend's from PyPI.
if(CUDAToolkit_FOUND)
  file(GLOB pytorch_cudnn ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/nvidia/cudnn/include)
  find_path(GRADPLAN_CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${pytorch_cudnn})
  find_path(GRADPLAN_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${PROJECT_SOURCE_DIR}/.venv/cudnn-frontend/include)
  if(GRADPLAN_CUDNN_INCLUDE_DIR AND GRADPLAN_CUDNN_FRONTEND_INCLUDE_DIR)
    set(GRADPLAN_HAS_CUDNN ON)
  elseif(GRADPLAN_REQUIRE_CUDA)
    message(FATAL_ERROR "The headers of cuDNN 9 and cudnn-frontend were not found, and GRADPLAN_REQUIRE_CUDA is on")
  else()
    message(NOTICE "No headers of cuDNN 9 and cudnn-frontend found: this build's convolutions are all generated")
  endif()
endif()

if(GRADPLAN_BUILD_TESTS)
  find_package(GTest REQUIRED)
endif()
