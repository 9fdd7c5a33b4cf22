#pragma once

#include <cuda.h>

#include "simulator/fault.h"

namespace gradplan::simulator {

/// A failure that a correct program must expect, such as a full device. It is not a fault.
class Refusal : public std::runtime_error {
 public:
  explicit Refusal(CUresult code, const std::string& message = {})
      : std::runtime_error(message), code_(code) {}

  CUresult code() const { return code_; }

 private:
  CUresult code_;
};

/// A call that breaks the API's contract.
class Misuse : public Fault {
 public:
  Misuse(CUresult code, const std::string& message) : Fault(FaultKind::api_misuse, message), code_(code) {}

  CUresult code() const { return code_; }

 private:
  CUresult code_;
};

template <class... Args>
void require(bool condition, CUresult code, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) throw Misuse(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  require(condition, CUDA_ERROR_INVALID_VALUE, format, std::forward<Args>(args)...);
}

/// Follows a pointer that the caller passed.
template <class T>
T& dereference(T* pointer) {
  if (pointer == nullptr) throw Misuse(CUDA_ERROR_INVALID_VALUE, "a pointer argument is null");
  return *pointer;
}

}  // namespace gradplan::simulator
