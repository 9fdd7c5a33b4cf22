#pragma once

#include <cuda.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "tests/simulator/machine.h"

namespace gradplan::simulator {

#define EXPECT_OK(call) EXPECT_EQ(static_cast<int>(call), 0)

/// A fresh context and stream. A test fails if it leaves a fault that it has not taken.
class DriverFixture : public testing::Test {
 protected:
  void SetUp() override {
    set_variable("GRADPLAN_SIMULATOR_FAULT_LOG", log_.c_str());
    start();
  }

  void TearDown() override {
    EXPECT_OK(cuDevicePrimaryCtxRelease(0));
    EXPECT_EQ(take_faults(), "");
    for (const char* name : variables_) unsetenv(name);
  }

  void set_variable(const char* name, const char* value) {
    setenv(name, value, 1);
    variables_.push_back(name);
  }

  void restart_with(const char* name, const char* value) {
    EXPECT_OK(cuDevicePrimaryCtxRelease(0));
    set_variable(name, value);
    start();
  }

  std::string take_faults() {
    const std::string text = read_text(log_);
    std::remove(log_.c_str());
    return text;
  }

  /// Whether the call failed and reported a fault with these words.
  testing::AssertionResult faults(int status, const std::string& words) {
    const std::string text = take_faults();
    return status == 0 ? testing::AssertionFailure() << "the call succeeded" : mentions(text, {words});
  }

  /// For a death test, since a sticky error lasts as long as the process. Exits with 0 if the wait fails with
  /// `expected`, and so does a later call.
  [[noreturn]] void exit_after_sticky_error(CUresult expected) {
    CUdeviceptr pointer = 0;
    const bool sticky = cuStreamSynchronize(stream()) == expected && cuMemAlloc(&pointer, 4) == expected;
    take_faults();
    std::_Exit(sticky ? 0 : 1);
  }

  CUstream stream() const { return stream_; }

  static CUdeviceptr allocate(size_t bytes) {
    CUdeviceptr pointer = 0;
    EXPECT_OK(cuMemAlloc(&pointer, bytes));
    return pointer;
  }

  template <class T>
  CUdeviceptr upload(const std::vector<T>& values) {
    const CUdeviceptr pointer = allocate(values.size() * sizeof(T));
    EXPECT_OK(cuMemcpyHtoDAsync(pointer, values.data(), values.size() * sizeof(T), stream_));
    return pointer;
  }

  template <class T>
  std::vector<T> download(CUdeviceptr pointer, size_t count) {
    std::vector<T> values(count);
    EXPECT_OK(cuMemcpyDtoHAsync(values.data(), pointer, count * sizeof(T), stream_));
    EXPECT_OK(cuStreamSynchronize(stream_));
    return values;
  }

 private:
  void start() {
    CUcontext context = nullptr;
    EXPECT_OK(cuInit(0));
    EXPECT_OK(cuDevicePrimaryCtxRetain(&context, 0));
    EXPECT_OK(cuCtxSetCurrent(context));
    EXPECT_OK(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
  }

  std::string log_ = testing::TempDir() + "gradplan-faults-" + std::to_string(getpid());
  std::vector<const char*> variables_;
  CUstream stream_ = nullptr;
};

}  // namespace gradplan::simulator
