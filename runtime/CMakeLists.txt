add_subdirectory(io)

# What this machine offers. The compiler takes its defaults from it.
gradplan_library(gp_cores cpu/cores.cpp cpu/features.cpp)

gradplan_library(gp_runtime
  arguments.cpp
  cpu/embedded_runner.cpp
  cpu/executor.cpp
  cpu/loaded_plan.cpp
  cpu/shared_pools.cpp
  cpu/thread_pool.cpp
  initializer.cpp
  instance.cpp
  padded_calls.cpp
  outcome.cpp
  replicas/callbacks.cpp
  replicas/communicator.cpp
  replicas/fingerprint.cpp
  replicas/mpi.cpp
  replicas/replicas.cpp
  run_progress.cpp
  state_transfer.cpp
  trace.cpp)
target_link_libraries(gp_runtime PUBLIC gp_io gp_plan gp_cores
                      PRIVATE nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

if(CUDAToolkit_FOUND)
  target_sources(gp_runtime PRIVATE
    cuda/blas.cpp
    cuda/device.cpp
    cuda/dnn.cpp
    cuda/driver.cpp
    cuda/embedded_runner.cpp
    cuda/executor.cpp
    cuda/launches.cpp
    cuda/loaded_plan.cpp
    cuda/nccl.cpp
    cuda/replay.cpp
    cuda/shared_library.cpp
    cuda/streams.cpp
    cuda/survey.cpp
    cuda/timer.cpp
    cuda/tuning/pins.cpp
    cuda/tuning/samples.cpp
    cuda/tuning/trial.cpp
    cuda/tuning/tuner.cpp
    cuda/tuning/verdicts.cpp
    cuda/tuning/ways.cpp)
  target_include_directories(gp_runtime SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  if(GRADPLAN_HAS_CUDNN)
    add_subdirectory(cuda/cudnn)
  endif()
  # Nothing links this, but it keeps a build without the toolkit compiling and linted.
  add_library(gp_without_cuda OBJECT cuda/absent.cpp)
  target_link_libraries(gp_without_cuda PRIVATE gp_runtime)
else()
  target_sources(gp_runtime PRIVATE cuda/absent.cpp)
endif()
