// cuGetProcAddress, and the names of errors.

#include <algorithm>
#include <array>
#include <climits>
#include <string_view>

#include "simulator/driver/driver.h"

using namespace gradplan::simulator;

namespace {

/// The versions for which a real driver hands out a function of this signature.
struct Export {
  std::string_view name;
  void* function;
  int first_version;
  int end_version = INT_MAX;
};

// The string is the base name, because `#` does not expand cuda.h's renaming macros.
#define EXPORT(function, ...) \
  Export { #function, reinterpret_cast<void*>(&(function)), __VA_ARGS__ }

const Export* find_export(std::string_view name) {
  static const std::array kExports{
      EXPORT(cuCtxGetCurrent, 4000),
      EXPORT(cuCtxGetDevice, 2000, 13000),
      EXPORT(cuCtxPopCurrent, 4000),
      EXPORT(cuCtxPushCurrent, 4000),
      EXPORT(cuCtxSetCurrent, 4000),
      EXPORT(cuCtxSynchronize, 2000, 13000),
      EXPORT(cuDeviceGet, 2000),
      EXPORT(cuDeviceGetAttribute, 2000),
      EXPORT(cuDeviceGetCount, 2000),
      EXPORT(cuDeviceGetName, 2000),
      EXPORT(cuDevicePrimaryCtxRelease, 11000),
      EXPORT(cuDevicePrimaryCtxRetain, 7000),
      EXPORT(cuDeviceTotalMem, 3020),
      EXPORT(cuDriverGetVersion, 2020),
      EXPORT(cuEventCreate, 2000),
      EXPORT(cuEventDestroy, 4000),
      EXPORT(cuEventElapsedTime, 2000),
      EXPORT(cuEventQuery, 2000),
      EXPORT(cuEventRecord, 2000),
      EXPORT(cuEventRecordWithFlags, 11010),
      EXPORT(cuEventSynchronize, 2000),
      EXPORT(cuFuncSetAttribute, 9000),
      EXPORT(cuGetErrorName, 6000),
      EXPORT(cuGetErrorString, 6000),
      EXPORT(cuGetProcAddress, 12000),
      EXPORT(cuGraphDestroy, 10000),
      EXPORT(cuGraphExecDestroy, 10000),
      EXPORT(cuGraphInstantiateWithFlags, 11040),
      EXPORT(cuGraphLaunch, 10000),
      EXPORT(cuInit, 2000),
      EXPORT(cuLaunchKernel, 4000),
      EXPORT(cuMemAlloc, 3020),
      EXPORT(cuMemAllocHost, 3020),
      EXPORT(cuMemFree, 3020),
      EXPORT(cuMemFreeHost, 2000),
      EXPORT(cuMemGetInfo, 3020),
      EXPORT(cuMemHostAlloc, 2020),
      EXPORT(cuMemcpyDtoDAsync, 3020),
      EXPORT(cuMemcpyDtoHAsync, 3020),
      EXPORT(cuMemcpyHtoDAsync, 3020),
      EXPORT(cuMemsetD16Async, 3020),
      EXPORT(cuMemsetD32Async, 3020),
      EXPORT(cuMemsetD8Async, 3020),
      EXPORT(cuModuleGetFunction, 2000),
      EXPORT(cuModuleLoadData, 2000),
      EXPORT(cuModuleLoadDataEx, 2010),
      EXPORT(cuModuleUnload, 2000),
      EXPORT(cuStreamBeginCapture, 10010),
      EXPORT(cuStreamCreate, 2000),
      EXPORT(cuStreamDestroy, 4000),
      EXPORT(cuStreamEndCapture, 10000),
      EXPORT(cuStreamQuery, 2000),
      EXPORT(cuStreamSynchronize, 2000),
      EXPORT(cuStreamWaitEvent, 3020),
  };
  const auto* found = std::ranges::find(kExports, name, &Export::name);
  return found == kExports.end() ? nullptr : found;
}

struct ErrorText {
  CUresult code;
  const char* name;
  const char* description;
};

#define ERROR_TEXT(code, description) \
  ErrorText { code, #code, description }

constexpr std::array kErrors{
    ERROR_TEXT(CUDA_SUCCESS, "no error"),
    ERROR_TEXT(CUDA_ERROR_INVALID_VALUE, "an argument is invalid"),
    ERROR_TEXT(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    ERROR_TEXT(CUDA_ERROR_NOT_INITIALIZED, "the driver is not initialised"),
    ERROR_TEXT(CUDA_ERROR_NO_DEVICE, "there is no CUDA device"),
    ERROR_TEXT(CUDA_ERROR_INVALID_DEVICE, "there is no such device"),
    ERROR_TEXT(CUDA_ERROR_INVALID_CONTEXT, "the context is invalid"),
    ERROR_TEXT(CUDA_ERROR_NO_BINARY_FOR_GPU, "the machine code is for another GPU"),
    ERROR_TEXT(CUDA_ERROR_INVALID_PTX, "the PTX could not be compiled"),
    ERROR_TEXT(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the PTX is newer than the driver"),
    ERROR_TEXT(CUDA_ERROR_INVALID_HANDLE, "a handle is invalid"),
    ERROR_TEXT(CUDA_ERROR_ILLEGAL_STATE, "the object is in the wrong state"),
    ERROR_TEXT(CUDA_ERROR_NOT_FOUND, "there is no such name"),
    ERROR_TEXT(CUDA_ERROR_NOT_READY, "the work has not finished"),
    ERROR_TEXT(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel touched an illegal address"),
    ERROR_TEXT(CUDA_ERROR_MISALIGNED_ADDRESS, "a kernel used a misaligned address"),
    ERROR_TEXT(CUDA_ERROR_LAUNCH_FAILED, "queued work failed"),
    ERROR_TEXT(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a capture forbids this"),
    ERROR_TEXT(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error spoiled the capture"),
    ERROR_TEXT(CUDA_ERROR_STREAM_CAPTURE_MERGE, "two captures would merge"),
    ERROR_TEXT(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream"),
    ERROR_TEXT(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "a stream has not joined the capture's first"),
    ERROR_TEXT(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a wait would leave the capture"),
    ERROR_TEXT(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "stream 0 would follow a capture"),
    ERROR_TEXT(CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture"),
    ERROR_TEXT(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began in another thread"),
    ERROR_TEXT(CUDA_ERROR_UNKNOWN, "unknown error"),
};

CUresult get_error_text(const char* function, CUresult code, const char* ErrorText::* field,
                        const char** text) {
  return api_call(function, [&] {
    const auto* found = std::ranges::find(kErrors, code, &ErrorText::code);
    dereference(text) = found == kErrors.end() ? nullptr : found->*field;
    if (found == kErrors.end()) throw Refusal(CUDA_ERROR_INVALID_VALUE);
  });
}

}  // namespace

CUresult cuGetProcAddress(const char* symbol, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  return api_call(__func__, [&] {
    dereference(function) = nullptr;
    require(flags <= CU_GET_PROC_ADDRESS_LEGACY_STREAM, "per-thread default streams are not simulated");
    if (version > Settings::current().driver_version) throw Refusal(CUDA_ERROR_INVALID_VALUE);
    const Export* found = find_export(&dereference(symbol));
    if (status != nullptr)
      *status = found != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    if (found == nullptr) return;
    require(version >= found->first_version && version < found->end_version,
            "at version {}, {} is missing or has another signature; ask for {}", version, symbol,
            found->first_version);
    *function = found->function;
  });
}

CUresult cuGetErrorName(CUresult code, const char** text) {
  return get_error_text(__func__, code, &ErrorText::name, text);
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  return get_error_text(__func__, code, &ErrorText::description, text);
}
