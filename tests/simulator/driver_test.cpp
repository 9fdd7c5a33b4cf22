#include <dlfcn.h>

#include <array>
#include <thread>

#include "tests/simulator/driver_fixture.h"

namespace gradplan::simulator {
namespace {

const std::string kIncrement =
    kernel_with("ld.global.b32 %r0, [%at]; add.s32 %r0, %r0, 1; st.global.b32 [%bt], %r0;");

class Driver : public DriverFixture {
 protected:
  static CUfunction load(const std::string& text) {
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    EXPECT_OK(cuModuleLoadData(&module, text.c_str()));
    EXPECT_OK(cuModuleGetFunction(&function, module, "k"));
    return function;
  }

  CUresult launch(CUfunction function, const Launch& size, CUdeviceptr a = 0, CUdeviceptr b = 0) {
    std::array<void*, 2> parameters{&a, &b};
    return cuLaunchKernel(function, size.grid[0], size.grid[1], size.grid[2], size.block[0], size.block[1],
                          size.block[2], size.dynamic_shared_bytes, stream(), parameters.data(), nullptr);
  }

  static int* pinned_int(int value) {
    void* pointer = nullptr;
    EXPECT_OK(cuMemHostAlloc(&pointer, sizeof(int), 0));
    return new (pointer) int(value);
  }
};
using DriverDeathTest = Driver;

TEST_F(Driver, RunsAKernel) {
  const CUdeviceptr out = allocate(16);
  EXPECT_OK(launch(load(kIncrement), shape(1, 3), upload<int>({5, 6, 7}), out));
  EXPECT_EQ(download<int>(out, 4), (std::vector{6, 7, 8, -1}));  // The last is poison.
}

TEST_F(Driver, FindsFunctionsByBaseNameAndVersion) {
  void* found = nullptr;
  CUdriverProcAddressQueryResult status{};
  EXPECT_OK(cuGetProcAddress("cuMemAlloc", &found, 3020, 0, &status));
  EXPECT_EQ(found, dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"));
  EXPECT_NE(found, nullptr);
  EXPECT_EQ(dlsym(RTLD_DEFAULT, "cuMemAlloc"), nullptr);

  EXPECT_OK(cuGetProcAddress("cuMemcpyHtoD", &found, 3020, 0, &status));
  EXPECT_EQ(found, nullptr);
  EXPECT_EQ(status, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);

  EXPECT_TRUE(faults(cuGetProcAddress("cuMemAlloc", &found, 2000, 0, &status), "ask for 3020"));
  EXPECT_TRUE(faults(cuGetProcAddress("cuCtxSynchronize", &found, 13000, 0, &status), "another signature"));
  set_variable("GRADPLAN_SIMULATOR_DRIVER_VERSION", "12000");
  EXPECT_EQ(cuGetProcAddress("cuInit", &found, 12010, 0, &status), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Driver, ContextIsCurrentPerThread) {
  CUdeviceptr pointer = 0;
  CUresult result = CUDA_SUCCESS;
  std::thread([&] { result = cuMemAlloc(&pointer, 4); }).join();
  EXPECT_EQ(result, CUDA_ERROR_INVALID_CONTEXT);
  EXPECT_TRUE(faults(result, "cuMemAlloc_v2: API misuse: no context is current"));

  CUcontext context = nullptr;
  EXPECT_OK(cuCtxPopCurrent(&context));
  EXPECT_TRUE(faults(cuMemAlloc(&pointer, 4), "no context"));
  EXPECT_OK(cuCtxPushCurrent(context));
  EXPECT_OK(cuMemAlloc(&pointer, 4));
}

TEST_F(Driver, LimitsOfTheMachineAreErrorsButNotFaults) {
  restart_with("GRADPLAN_SIMULATOR_MEMORY", "1000");
  CUdeviceptr pointer = allocate(600);
  size_t free = 0;
  size_t total = 0;
  EXPECT_OK(cuMemGetInfo(&free, &total));
  EXPECT_EQ(free, 400U);
  EXPECT_EQ(cuMemAlloc(&pointer, 600), CUDA_ERROR_OUT_OF_MEMORY);

  CUmodule module = nullptr;
  const char* hopper = ".version 8.0 .target sm_90 .address_size 64";
  EXPECT_EQ(cuModuleLoadData(&module, hopper), CUDA_ERROR_INVALID_PTX);
  restart_with("GRADPLAN_SIMULATOR_SM", "90");
  EXPECT_OK(cuModuleLoadData(&module, hopper));
  restart_with("GRADPLAN_SIMULATOR_DRIVER_VERSION", "11080");
  EXPECT_EQ(cuModuleLoadData(&module, hopper), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);

  set_variable("GRADPLAN_SIMULATOR_DEVICES", "0");
  EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
  set_variable("GRADPLAN_SIMULATOR_DEVICES", "many");
  EXPECT_TRUE(faults(cuInit(0), "GRADPLAN_SIMULATOR_DEVICES must be a whole number"));
}

TEST_F(Driver, BadPtxFillsTheErrorLog) {
  std::array<char, 200> log{};
  std::array options{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void*, 2> values{log.data(), reinterpret_cast<void*>(log.size())};
  CUmodule module = nullptr;
  EXPECT_EQ(cuModuleLoadDataEx(&module, kernel_with("oops;").c_str(), 2, options.data(), values.data()),
            CUDA_ERROR_INVALID_PTX);
  EXPECT_TRUE(mentions(log.data(), {"line 2", "oops"}));
  EXPECT_TRUE(mentions(take_faults(), {"oops"}));
}

TEST_F(Driver, ChecksTheShapeOfALaunch) {
  CUfunction plain = load(kernel_with(""));
  EXPECT_TRUE(faults(launch(plain, shape(0, 1)), "grid of 0x1x1"));
  EXPECT_TRUE(faults(launch(plain, {{1, 65536, 1}}), "grid of 1x65536x1"));
  EXPECT_TRUE(faults(launch(plain, {{1, 1, 1}, {64, 32, 1}}), "block of 64x32x1"));
  const std::string head = ".version 7.0 .target sm_80 .address_size 64 .entry k() ";
  EXPECT_TRUE(faults(launch(load(head + ".reqntid 128 {}"), shape(1, 64)), ".reqntid"));
  EXPECT_TRUE(faults(launch(load(head + ".maxntid 32, 1, 1 {}"), shape(1, 64)), ".maxntid"));
}

TEST_F(Driver, LargeSharedMemoryNeedsTheAttribute) {
  CUfunction function = load(kernel_with(".shared .b8 s[1024];"));
  const auto allow = [&](int bytes) {
    return cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
  };
  EXPECT_OK(launch(function, shape(1, 1, 47 * 1024)));
  EXPECT_TRUE(faults(launch(function, shape(1, 1, 48 * 1024)), "MAX_DYNAMIC_SHARED_SIZE_BYTES"));
  EXPECT_EQ(allow(163 * 1024), CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(allow(162 * 1024));
  EXPECT_OK(launch(function, shape(1, 1, 162 * 1024)));
}

TEST_F(Driver, ChecksPointersAndHandles) {
  CUdeviceptr pointer = 0;
  EXPECT_TRUE(faults(cuMemAlloc(&pointer, 0), "the size is 0"));
  pointer = allocate(16);
  EXPECT_EQ(pointer % 256, 0U);
  EXPECT_TRUE(faults(cuMemsetD32Async(pointer, 0, 5, stream()), "out of bounds"));
  EXPECT_TRUE(faults(cuMemcpyDtoDAsync(pointer + 4, pointer, 8, stream()), "overlap"));
  EXPECT_TRUE(faults(cuMemcpyHtoDAsync(pointer, pinned_int(0), 8, stream()), "pinned allocation of 4 bytes"));
  EXPECT_OK(cuMemFree(pointer));
  EXPECT_TRUE(faults(cuMemFree(pointer), "not the start of a live allocation"));
  EXPECT_TRUE(faults(cuMemsetD8Async(pointer, 0, 1, stream()), "no live allocation"));
  EXPECT_OK(cuStreamDestroy(stream()));
  EXPECT_TRUE(faults(cuStreamSynchronize(stream()), "the stream was destroyed"));
}

TEST_F(Driver, WorkRunsOnlyWhenSomethingWaits) {
  int* host = pinned_int(0);
  EXPECT_OK(cuMemcpyDtoHAsync(host, upload<int>({7}), 4, stream()));
  EXPECT_OK(cuStreamSynchronize(nullptr));  // A non-blocking stream is not ordered with stream 0.
  EXPECT_EQ(cuStreamQuery(stream()), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(*host, 0);
  EXPECT_OK(cuStreamQuery(stream()));
  EXPECT_EQ(*host, 7);
}

TEST_F(Driver, BlockingStreamsAreOrderedWithStreamZero) {
  CUstream blocking = nullptr;
  EXPECT_OK(cuStreamCreate(&blocking, CU_STREAM_DEFAULT));
  const CUdeviceptr value = allocate(4);
  int* host = pinned_int(0);
  EXPECT_OK(cuMemsetD32Async(value, 3, 1, nullptr));
  EXPECT_OK(cuMemcpyDtoHAsync(host, value, 4, blocking));
  EXPECT_OK(cuStreamSynchronize(nullptr));
  EXPECT_EQ(*host, 3);
}

TEST_F(Driver, AWaitBindsToTheLatestRecord) {
  CUstream other = nullptr;
  CUevent event = nullptr;
  EXPECT_OK(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
  EXPECT_OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  EXPECT_TRUE(faults(cuStreamWaitEvent(stream(), event, 0), "never recorded"));

  const CUdeviceptr value = allocate(4);
  const CUdeviceptr later = allocate(4);
  EXPECT_OK(cuMemsetD32Async(value, 1, 1, other));
  EXPECT_OK(cuEventRecord(event, other));
  EXPECT_OK(cuStreamWaitEvent(stream(), event, 0));
  EXPECT_OK(cuMemsetD32Async(later, 2, 1, other));
  EXPECT_OK(cuEventRecord(event, other));
  EXPECT_EQ(download<int>(value, 1)[0], 1);
  EXPECT_TRUE(faults(cuMemsetD32Async(later, 3, 1, stream()), "race"));

  float milliseconds = 0;
  EXPECT_TRUE(faults(cuEventElapsedTime(&milliseconds, event, event), "without timing"));
}

TEST_F(Driver, ElapsedTimeNeedsFinishedEvents) {
  std::array<CUevent, 2> events{};
  for (CUevent& event : events) {
    EXPECT_OK(cuEventCreate(&event, 0));
    EXPECT_OK(cuEventRecord(event, stream()));
    upload<int>({1});
  }
  float milliseconds = 0;
  EXPECT_TRUE(faults(cuEventElapsedTime(&milliseconds, events[0], events[1]), "nothing has waited"));
  EXPECT_OK(cuEventSynchronize(events[1]));
  EXPECT_OK(cuEventElapsedTime(&milliseconds, events[0], events[1]));
  EXPECT_GT(milliseconds, 0);
}

TEST_F(Driver, OneStagingBufferMayServeCopiesInBothDirections) {
  int* host = pinned_int(0);
  const CUdeviceptr copy = allocate(4);
  EXPECT_OK(cuMemcpyDtoHAsync(host, upload<int>({9}), 4, stream()));
  EXPECT_OK(cuMemcpyHtoDAsync(copy, host, 4, stream()));
  EXPECT_EQ(download<int>(copy, 1)[0], 9);
}

TEST_F(DriverDeathTest, PinnedMemoryReusedBeforeAWait) {
  const auto reuse = [&] {
    int* host = pinned_int(1);
    cuMemcpyHtoDAsync(allocate(4), host, 4, stream());
    *host = 2;
    exit_after_sticky_error(CUDA_ERROR_LAUNCH_FAILED);
  };
  EXPECT_EXIT(reuse(), testing::ExitedWithCode(0), "the host changed pinned memory");
}

TEST_F(DriverDeathTest, AKernelsFaultComesLateAndSticks) {
  const auto run = [&](int offset, CUresult expected) {
    if (launch(load(kIncrement), shape(1, 1), upload<int>({1, 2}) + offset, allocate(4)) != CUDA_SUCCESS)
      return;
    exit_after_sticky_error(expected);
  };
  EXPECT_EXIT(run(8, CUDA_ERROR_ILLEGAL_ADDRESS), testing::ExitedWithCode(0), "out of bounds: kernel 'k'");
  EXPECT_EXIT(run(2, CUDA_ERROR_MISALIGNED_ADDRESS), testing::ExitedWithCode(0),
              "misaligned access: kernel 'k'");
}

}  // namespace
}  // namespace gradplan::simulator
