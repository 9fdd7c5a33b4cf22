#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <string>
#include <vector>

namespace gradplan::runtime::cuda {

/// Where a library of NVIDIA's may be, the best place first: a copy that the process has loaded, the loader's
/// search path, what pip has installed with PyTorch, and the toolkit. If the environment variable is set,
/// only what it names.
std::vector<std::string> places_of(const char* variable, std::initializer_list<const char*> names);
std::vector<std::string> places_of_driver();
std::vector<std::string> places_of_blas();
std::vector<std::string> places_of_dnn();
std::vector<std::string> places_of_nccl();

/// A library opened at run time, so that one build serves machines with and without it. It is never closed:
/// NVIDIA's libraries keep threads and exit handlers.
class SharedLibrary {
 public:
  /// Opens the first that it can.
  explicit SharedLibrary(const std::vector<std::string>& places);

  bool is_open() const { return handle_ != nullptr; }
  void* handle() const { return handle_; }
  /// Why it is not open.
  const std::string& error() const { return error_; }

  /// Sets `function`, to null if the library lacks it, and says which.
  template <class Function>
  bool find(const char* name, Function& function) const {
    function = is_open() ? reinterpret_cast<Function>(dlsym(handle_, name)) : nullptr;
    return function != nullptr;
  }

 private:
  void* handle_ = nullptr;
  std::string error_;
};

}  // namespace gradplan::runtime::cuda
