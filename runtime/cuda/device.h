#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/cuda/driver.h"

namespace gradplan::runtime::cuda {

/// A GPU's primary context, which PyTorch uses too, and all that was created through this object. Device
/// addresses are held as pointers, which the host must not follow. Every call needs a Scope.
class Device {
 public:
  /// Makes the context current in this thread, and afterwards leaves the thread's own as it was.
  class Scope {
   public:
    /// If that fails, the next call says why.
    explicit Scope(const Device& device) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    bool is_pushed_;
  };

  explicit Device(int ordinal);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const Driver& driver() const { return driver_; }

  /// Equal for GPUs on which the same code is fastest.
  std::string kind() const;
  /// 86 for sm_86.
  int capability() const;

  /// Throws UserError unless the GPU is at least `arch`, such as "sm_80", and has that much memory free.
  void require(const std::string& arch, int64_t bytes) const;

  /// Null for zero bytes.
  std::byte* allocate(int64_t bytes);
  std::byte* allocate_pinned(int64_t bytes);
  /// It is not ordered with stream 0.
  CUstream create_stream();
  CUevent create_event(CUevent_flags flags = CU_EVENT_DISABLE_TIMING);

  /// One function for each of Plan::kernels.
  std::vector<CUfunction> load_kernels(const plan::Plan& plan);

  /// The host must leave its side alone until it has waited for the copy.
  void copy_to_device(void* to, const void* from, int64_t bytes, CUstream stream) const;
  void copy_to_host(void* to, const void* from, int64_t bytes, CUstream stream) const;
  void copy_on_device(void* to, const void* from, int64_t bytes, CUstream stream) const;
  /// `parameters` points at each of the kernel's parameters.
  void launch(CUfunction function, const plan::Kernel& kernel, void** parameters, CUstream stream) const;

  void record(CUevent event, CUstream stream, CUevent_record_flags flags = CU_EVENT_RECORD_DEFAULT) const;
  /// The stream's later work follows the event's latest record.
  void wait(CUstream stream, CUevent event) const;
  void synchronize(CUstream stream) const;
  void synchronize(CUevent event) const;
  /// For destructors: waits for whatever is still queued on the streams that it created.
  void drain() const noexcept;

 private:
  int attribute(CUdevice_attribute which) const;
  std::string name() const;
  /// From the plan's cubin if the driver takes it, and else from its PTX.
  CUmodule load_module(const plan::Plan& plan);
  CUmodule compile_ptx(std::span<const std::byte> ptx) const;

  Driver driver_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  std::vector<CUstream> streams_;
  std::vector<std::function<void()>> releases_;
};

}  // namespace gradplan::runtime::cuda
