#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "runtime/cuda/driver.h"
#include "runtime/plan/plan.h"

namespace gradplan::runtime::cuda {

/// The first GPU's primary context, one non-blocking stream, and all that was allocated through them. Device
/// addresses are held as pointers, which the host must not follow. All work is queued on the stream.
class Device {
 public:
  Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device() { drain(); }

  /// Contexts are current per thread. Call this before anything else, on each entry from outside.
  void make_current() const;

  CUstream stream() const { return stream_; }

  /// Throws UserError unless the GPU is at least `arch`, such as "sm_80", and has that much memory free.
  void require(const std::string& arch, int64_t bytes) const;

  /// Null for zero bytes.
  std::byte* allocate(int64_t bytes);
  std::byte* allocate_pinned(int64_t bytes);

  /// One function for each of Plan::kernels.
  std::vector<CUfunction> load_kernels(const plan::Plan& plan);

  /// The host side is pinned memory, which must be left alone until synchronize().
  void copy_to_device(void* to, const void* from, int64_t bytes) const;
  void copy_to_host(void* to, const void* from, int64_t bytes) const;
  /// `parameters` points at each of the kernel's parameters.
  void launch(CUfunction function, const plan::Kernel& kernel, void** parameters) const;
  void synchronize() const;
  /// For destructors: makes the context current and waits for any work that an exception left queued.
  void drain() const noexcept;

 private:
  /// Releases resources in reverse order, also when a constructor throws.
  class Releases {
   public:
    Releases() = default;
    Releases(const Releases&) = delete;
    Releases& operator=(const Releases&) = delete;
    ~Releases() {
      for (; !actions_.empty(); actions_.pop_back()) actions_.back()();
    }

    void add(std::function<void()> action) { actions_.push_back(std::move(action)); }

   private:
    std::vector<std::function<void()>> actions_;
  };

  int attribute(CUdevice_attribute which) const;
  std::string name() const;
  CUmodule load_module(std::span<const std::byte> ptx);

  Driver driver_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  Releases releases_;
};

}  // namespace gradplan::runtime::cuda
