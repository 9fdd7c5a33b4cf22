cmake_minimum_required(VERSION 3.25)
project(gradplan VERSION 0.1.0 LANGUAGES C CXX)

option(GRADPLAN_BUILD_TESTS "Build the tests, the simulated GPU and the benchmarks" ON)
option(GRADPLAN_REQUIRE_CUDA "Fail if the CUDA toolkit is missing, instead of building for the CPU only" OFF)
option(GRADPLAN_WARNINGS_AS_ERRORS "Treat compiler warnings as errors" OFF)

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(support)
add_subdirectory(ir)
add_subdirectory(frontend)
add_subdirectory(passes)
add_subdirectory(runtime)
add_subdirectory(codegen)
add_subdirectory(tools)

if(SKBUILD)
  include(cmake/Wheel.cmake)
endif()

if(GRADPLAN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
