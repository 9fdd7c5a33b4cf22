#pragma once

#include <functional>
#include <future>
#include <thread>

#include "support/compile_monitor.h"
#include "support/wait.h"

namespace gradplan::driver {

/// A part of a compilation that may turn out not to be needed. It runs on another core, or with only one,
/// when its result is asked for. To destroy it cancels it.
template <class T>
class BackgroundTask {
 public:
  explicit BackgroundTask(std::function<T()> work) {
    if (std::thread::hardware_concurrency() < 2) {
      result_ = std::async(std::launch::deferred, std::move(work));
      return;
    }
    result_ = std::async(std::launch::async, [this, work = std::move(work)] {
      const CompileMonitor::Attachment attachment(monitor_);
      return work();
    });
  }
  BackgroundTask(const BackgroundTask&) = delete;
  BackgroundTask& operator=(const BackgroundTask&) = delete;
  ~BackgroundTask() { monitor_.cancel(); }

  /// Throws what the work threw, or Cancelled if the caller's own compilation is.
  T get() { return get_unless_cancelled(result_); }

 private:
  CompileMonitor monitor_;
  std::future<T> result_;  ///< Its destructor waits for the thread, so it comes after the monitor.
};

}  // namespace gradplan::driver
