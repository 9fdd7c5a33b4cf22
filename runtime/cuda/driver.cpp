#include "runtime/cuda/driver.h"

#include "runtime/cuda/shared_library.h"
#include "support/error.h"

namespace gradplan::runtime::cuda {
namespace {

constexpr std::string_view kUseTheCpu = "To run without a GPU, compile with --target cpu";

[[noreturn]] void refuse_old_driver(std::string_view missing) {
  user_error(
      "the NVIDIA driver is too old: it lacks {}. gradplan needs one for CUDA 12.0 or newer (version 525)",
      missing);
}

}  // namespace

Driver::Driver() {
  const SharedLibrary library(places_of_driver());
  user_check(library.is_open(), "the plan is for cuda, but no NVIDIA driver was found ({}). {}",
             library.error(), kUseTheCpu);
  PFN_cuGetProcAddress_v12000 get_address = nullptr;
  if (!library.find("cuGetProcAddress_v2", get_address)) refuse_old_driver("cuGetProcAddress_v2");

  const auto find = [&]<class Function>(Function& function, const char* name, int version) {
    void* address = nullptr;
    CUdriverProcAddressQueryResult found{};
    const CUresult result = get_address(name, &address, version, CU_GET_PROC_ADDRESS_DEFAULT, &found);
    user_check(result != CUDA_ERROR_STUB_LIBRARY,
               "the plan is for cuda, but no NVIDIA driver was found, only the toolkit's stub. {}",
               kUseTheCpu);
    // A missing function gives success and a null pointer.
    if (result != CUDA_SUCCESS || address == nullptr) refuse_old_driver(name);
    function = reinterpret_cast<Function>(address);
  };
  find(get_error_name, "cuGetErrorName", 6000);
  find(get_error_string, "cuGetErrorString", 6000);
  find(init, "cuInit", 2000);
  find(device_get_count, "cuDeviceGetCount", 2000);
  find(device_get, "cuDeviceGet", 2000);
  find(device_get_name, "cuDeviceGetName", 2000);
  find(device_get_attribute, "cuDeviceGetAttribute", 2000);
  find(primary_context_retain, "cuDevicePrimaryCtxRetain", 7000);
  find(primary_context_release, "cuDevicePrimaryCtxRelease", 11000);
  find(context_push, "cuCtxPushCurrent", 4000);
  find(context_pop, "cuCtxPopCurrent", 4000);
  find(memory_get_info, "cuMemGetInfo", 3020);
  find(memory_allocate, "cuMemAlloc", 3020);
  find(memory_free, "cuMemFree", 3020);
  find(pinned_allocate, "cuMemHostAlloc", 2020);
  find(pinned_free, "cuMemFreeHost", 2000);
  find(copy_to_device, "cuMemcpyHtoDAsync", 3020);
  find(copy_to_host, "cuMemcpyDtoHAsync", 3020);
  find(copy_on_device, "cuMemcpyDtoDAsync", 3020);
  find(stream_create, "cuStreamCreate", 2000);
  find(stream_destroy, "cuStreamDestroy", 4000);
  find(stream_synchronize, "cuStreamSynchronize", 2000);
  find(stream_wait, "cuStreamWaitEvent", 3020);
  find(event_create, "cuEventCreate", 2000);
  find(event_destroy, "cuEventDestroy", 4000);
  find(event_record, "cuEventRecordWithFlags", 11010);
  find(event_synchronize, "cuEventSynchronize", 2000);
  find(event_query, "cuEventQuery", 2000);
  find(event_elapsed_time, "cuEventElapsedTime", 2000);
  find(begin_capture, "cuStreamBeginCapture", 10010);
  find(end_capture, "cuStreamEndCapture", 10000);
  find(graph_destroy, "cuGraphDestroy", 10000);
  find(graph_instantiate, "cuGraphInstantiateWithFlags", 11040);
  find(graph_instance_destroy, "cuGraphExecDestroy", 10000);
  find(graph_launch, "cuGraphLaunch", 10000);
  find(module_load, "cuModuleLoadDataEx", 2010);
  find(module_unload, "cuModuleUnload", 2000);
  find(module_get_function, "cuModuleGetFunction", 2000);
  find(function_set_attribute, "cuFuncSetAttribute", 9000);
  find(launch_kernel, "cuLaunchKernel", 4000);

  if (const CUresult result = init(0); result != CUDA_ERROR_NO_DEVICE) {
    check(result, "start the NVIDIA driver");
    check(device_get_count(&devices), "count the GPUs");
  }
  user_check(devices > 0, "the plan is for cuda, but the NVIDIA driver found no GPU. {}", kUseTheCpu);
}

std::string Driver::describe(CUresult result) const {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (get_error_name(result, &name) != CUDA_SUCCESS || get_error_string(result, &meaning) != CUDA_SUCCESS) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, meaning);
}

void Driver::check(CUresult result, std::string_view action) const {
  switch (result) {
    case CUDA_SUCCESS: return;
    case CUDA_ERROR_INVALID_VALUE:
    case CUDA_ERROR_INVALID_CONTEXT:
    case CUDA_ERROR_INVALID_HANDLE:
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_NOT_FOUND:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES:
    case CUDA_ERROR_STREAM_CAPTURE_UNJOINED:
    case CUDA_ERROR_STREAM_CAPTURE_ISOLATION:
    case CUDA_ERROR_CAPTURED_EVENT:
    case CUDA_ERROR_LAUNCH_FAILED: internal_error("cannot {}: {}", action, describe(result));
    default: user_error("cannot {}: {}", action, describe(result));
  }
}

}  // namespace gradplan::runtime::cuda
