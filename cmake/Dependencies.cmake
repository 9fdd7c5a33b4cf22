find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(FlatBuffers 2 REQUIRED CONFIG)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_package(LLVM 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22)

# The shared library links much faster, but a wheel must run where there is no LLVM.
if(SKBUILD)
  llvm_map_components_to_libnames(GRADPLAN_LLVM_LIBRARIES core object passes nvptxcodegen x86asmparser x86codegen)
else()
  set(GRADPLAN_LLVM_LIBRARIES LLVM)
endif()

# Only the toolkit's headers are needed: the driver and cuBLASLt are loaded at run time.
find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND)
  message(STATUS "CUDA toolkit ${CUDAToolkit_VERSION}: building the CUDA runtime")
elseif(GRADPLAN_REQUIRE_CUDA)
  message(FATAL_ERROR "The CUDA toolkit (12 or newer) was not found, and GRADPLAN_REQUIRE_CUDA is on")
else()
  message(NOTICE "No CUDA toolkit found: this build runs plans on the CPU only")
endif()

if(GRADPLAN_BUILD_TESTS)
  find_package(GTest REQUIRED)
endif()
