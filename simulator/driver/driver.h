#pragma once

#include <cuda.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "simulator/driver/context.h"

namespace gradplan::simulator {

/// The process's driver state. Use it only inside api_call().
class Driver {
 public:
  static Driver& instance();

  void initialise();
  void require_initialised() const;
  void require_device(CUdevice device) const;

  CUcontext retain(CUdevice device);
  void release(CUdevice device);
  Context& context(CUcontext handle);
  void synchronize_all();

  /// The calling thread's contexts. The last is current.
  std::vector<CUcontext>& context_stack();
  Context& current_context();

  /// Reports a fault in queued work. As on a GPU, every later call on any context fails too.
  [[noreturn]] void fail_for_good(const Fault& fault);
  void check_sticky_error() const;

 private:
  Driver() = default;

  bool initialised_ = false;
  CUresult sticky_error_ = CUDA_SUCCESS;
  Handles<CUcontext, std::unique_ptr<Context>> contexts_{"context"};
  std::map<uintptr_t, std::vector<CUcontext>> context_stacks_;
};

/// Runs the body of the API function `name` under the driver's lock. Reports a Fault, and turns every
/// exception into an error code.
CUresult api_call(const char* name, const std::function<void()>& body) noexcept;

/// As api_call, for a function that needs a current context and fails after a sticky error.
CUresult context_call(const char* name, const std::function<void(Context&)>& body) noexcept;

}  // namespace gradplan::simulator
