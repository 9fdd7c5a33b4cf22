add_subdirectory(unit)
if(CUDAToolkit_FOUND)
  add_subdirectory(simulator)
endif()
