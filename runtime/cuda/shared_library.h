#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <initializer_list>
#include <string>

namespace gradplan::runtime::cuda {

/// A library opened at run time, so that one build serves machines with and without it. It is never closed:
/// NVIDIA's libraries keep threads and exit handlers.
class SharedLibrary {
 public:
  /// Opens the path in the environment variable if that is set, or else the first default that opens.
  SharedLibrary(const char* variable, std::initializer_list<const char*> defaults) {
    if (const char* chosen = std::getenv(variable); chosen != nullptr && *chosen != 0) {
      open(chosen);
      return;
    }
    for (const char* name : defaults) {
      if (!is_open()) open(name);
    }
  }

  bool is_open() const { return handle_ != nullptr; }
  /// Why it is not open.
  const std::string& error() const { return error_; }

  /// Sets `function`, to null if the library lacks it, and says which.
  template <class Function>
  bool find(const char* name, Function& function) const {
    function = is_open() ? reinterpret_cast<Function>(dlsym(handle_, name)) : nullptr;
    return function != nullptr;
  }

 private:
  void open(const char* path) {
    handle_ = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!is_open()) error_ = dlerror();
  }

  void* handle_ = nullptr;
  std::string error_;
};

}  // namespace gradplan::runtime::cuda
