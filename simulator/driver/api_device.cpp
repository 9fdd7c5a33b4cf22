// Devices and contexts. cuda.h gives these functions C linkage and their versioned names.

#include <cstdio>

#include "simulator/driver/driver.h"

using namespace gradplan::simulator;

namespace {

uint64_t device_attribute(CUdevice_attribute attribute) {
  const Settings settings = Settings::current();
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return settings.compute_capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return settings.compute_capability % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return kMaxBlockThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return kMaxBlockZ;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return kMaxGridX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return kMaxGridYZ;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return kDefaultSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return settings.max_shared_bytes();
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return kWarpSize;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
    default:
      throw Misuse(CUDA_ERROR_INVALID_VALUE,
                   fmt::format("attribute {} is not simulated", static_cast<int>(attribute)));
  }
}

CUresult device_call(const char* name, CUdevice device, const std::function<void()>& body) {
  return api_call(name, [&] {
    Driver::instance().require_device(device);
    body();
  });
}

CUresult stack_call(const char* name, const std::function<void(std::vector<CUcontext>&)>& body) {
  return api_call(name, [&] {
    Driver::instance().require_initialised();
    body(Driver::instance().context_stack());
  });
}

}  // namespace

CUresult cuInit(unsigned flags) {
  return api_call(__func__, [&] {
    require(flags == 0, "the flags must be 0");
    Driver::instance().initialise();
  });
}

CUresult cuDriverGetVersion(int* version) {
  return api_call(__func__, [&] { dereference(version) = Settings::current().driver_version; });
}

CUresult cuDeviceGetCount(int* count) {
  return api_call(__func__, [&] {
    Driver::instance().require_initialised();
    dereference(count) = Settings::current().device_count;
  });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return api_call(__func__, [&] {
    Driver::instance().require_initialised();
    if (ordinal < 0 || ordinal >= Settings::current().device_count) throw Refusal(CUDA_ERROR_INVALID_DEVICE);
    dereference(device) = ordinal;
  });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return device_call(__func__, device, [&] {
    require(length > 0, "the length must be positive");
    std::snprintf(&dereference(name), length, "Simulated GPU (sm_%d)",
                  Settings::current().compute_capability);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return device_call(__func__, device,
                     [&] { dereference(value) = static_cast<int>(device_attribute(attribute)); });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return device_call(__func__, device, [&] { dereference(bytes) = Settings::current().memory_bytes; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return api_call(__func__, [&] { dereference(context) = Driver::instance().retain(device); });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return api_call(__func__, [&] { Driver::instance().release(device); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return stack_call(__func__, [&](std::vector<CUcontext>& stack) {
    if (context != nullptr) Driver::instance().context(context);
    if (!stack.empty()) stack.pop_back();
    if (context != nullptr) stack.push_back(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return stack_call(__func__, [&](std::vector<CUcontext>& stack) {
    dereference(context) = stack.empty() ? nullptr : stack.back();
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return stack_call(__func__, [&](std::vector<CUcontext>& stack) {
    Driver::instance().context(context);
    stack.push_back(context);
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return stack_call(__func__, [&](std::vector<CUcontext>& stack) {
    require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "no context is current in this thread");
    if (context != nullptr) *context = stack.back();
    stack.pop_back();
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return context_call(__func__, [&](Context& context) { dereference(device) = context.device; });
}

CUresult cuCtxSynchronize() {
  return context_call(__func__, [](Context& context) { context.synchronize(); });
}
