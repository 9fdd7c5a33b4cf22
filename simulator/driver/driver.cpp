#include "simulator/driver/driver.h"

#include <mutex>

namespace gradplan::simulator {
namespace {

/// Work that nobody waited for can still hold faults.
[[gnu::destructor]] void finish_queued_work() {
  api_call("exit", [] { Driver::instance().synchronize_all(); });
}

}  // namespace

uintptr_t new_handle_number() {
  static uintptr_t last = 0x1000;  // Small numbers name the default streams.
  return last += 16;
}

// Never destroyed: a program's static destructors may still call the driver.
Driver& Driver::instance() {
  static auto* driver = new Driver;
  return *driver;
}

void Driver::synchronize_all() {
  check_sticky_error();
  for (const auto& [handle, context] : contexts_.all()) context->scheduler.wait_for_all();
}

void Driver::initialise() {
  if (Settings::current().device_count == 0) throw Refusal(CUDA_ERROR_NO_DEVICE);
  initialised_ = true;
}

void Driver::require_initialised() const {
  require(initialised_, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
}

void Driver::require_device(CUdevice device) const {
  require_initialised();
  require(device >= 0 && device < Settings::current().device_count, CUDA_ERROR_INVALID_DEVICE,
          "there is no device {}", device);
}

CUcontext Driver::retain(CUdevice device) {
  require_device(device);
  check_sticky_error();
  CUcontext found = nullptr;
  for (const auto& [handle, context] : contexts_.all()) {
    if (context->device == device) found = handle;
  }
  if (found == nullptr) found = contexts_.add(std::make_unique<Context>(device));
  ++contexts_[found]->retain_count;
  return found;
}

void Driver::release(CUdevice device) {
  require_initialised();
  for (auto& [handle, context] : contexts_.all()) {
    if (context->device != device) continue;
    if (--context->retain_count > 0) return;
    const std::unique_ptr<Context> last = std::move(context);
    contexts_.remove(handle);
    if (sticky_error_ == CUDA_SUCCESS) last->scheduler.wait_for_all();
    return;
  }
  throw Misuse(CUDA_ERROR_INVALID_CONTEXT,
               fmt::format("device {}'s primary context is not retained", device));
}

Context& Driver::context(CUcontext handle) {
  require_initialised();
  require(contexts_.all().contains(handle), CUDA_ERROR_INVALID_CONTEXT,
          "the context is null or was released");
  return *contexts_[handle];
}

std::vector<CUcontext>& Driver::context_stack() {
  // Only the key is thread_local, because static destructors run after those of thread_local objects.
  thread_local const uintptr_t thread = new_handle_number();
  return context_stacks_[thread];
}

Context& Driver::current_context() {
  require_initialised();
  require(!context_stack().empty(), CUDA_ERROR_INVALID_CONTEXT, "no context is current in this thread");
  return context(context_stack().back());
}

void Driver::fail_for_good(const Fault& fault) {
  report_fault(fault.what());
  switch (fault.kind()) {
    case FaultKind::out_of_bounds:
    case FaultKind::forbidden_access: sticky_error_ = CUDA_ERROR_ILLEGAL_ADDRESS; break;
    case FaultKind::misaligned: sticky_error_ = CUDA_ERROR_MISALIGNED_ADDRESS; break;
    default: sticky_error_ = CUDA_ERROR_LAUNCH_FAILED; break;
  }
  throw Refusal(sticky_error_);
}

void Driver::check_sticky_error() const {
  if (sticky_error_ != CUDA_SUCCESS) throw Refusal(sticky_error_);
}

CUresult api_call(const char* name, const std::function<void()>& body) noexcept {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const auto report = [&](const std::exception& error, CUresult code) {
    report_fault(fmt::format("{}: {}", name, error.what()));
    return code;
  };
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    return refusal.code();
  } catch (const Misuse& misuse) {
    return report(misuse, misuse.code());
  } catch (const Fault& fault) {
    return report(fault,
                  fault.kind() == FaultKind::invalid_ptx ? CUDA_ERROR_INVALID_PTX : CUDA_ERROR_INVALID_VALUE);
  } catch (const std::exception& error) {
    return report(error, CUDA_ERROR_UNKNOWN);
  }
}

CUresult context_call(const char* name, const std::function<void(Context&)>& body) noexcept {
  return api_call(name, [&] {
    Driver& driver = Driver::instance();
    driver.check_sticky_error();
    body(driver.current_context());
  });
}

}  // namespace gradplan::simulator
