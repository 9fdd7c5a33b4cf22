#pragma once

#include <chrono>
#include <future>

#include "support/compile_monitor.h"

namespace gradplan {

/// As future.get(), but throws Cancelled if the caller's own compilation is cancelled meanwhile.
template <class T>
T get_unless_cancelled(std::future<T>& future) {
  while (future.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout) stop_if_cancelled();
  return future.get();
}

}  // namespace gradplan
