#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/llvm/code_blob.h"

namespace llvm {
class Function;
class LLVMContext;
class Module;
class TargetMachine;
}  // namespace llvm

namespace gradplan::codegen {

/// The best CPU arch that this machine runs. Throws UserError if it runs none.
std::string host_arch();

/// Owns one of LLVM's objects, but leaks it if an exception ends its scope. An exception skips the clean-up
/// in LLVM's own functions, so the object may then point at what is gone.
template <class T>
class LeakedOnError {
 public:
  explicit LeakedOnError(std::unique_ptr<T> object = std::make_unique<T>()) : object_(object.release()) {}
  LeakedOnError(const LeakedOnError&) = delete;
  LeakedOnError& operator=(const LeakedOnError&) = delete;
  ~LeakedOnError() {
    if (std::uncaught_exceptions() == exceptions_) delete object_;
  }

  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }

 private:
  T* object_;
  int exceptions_ = std::uncaught_exceptions();
};

/// LLVM, set up for one arch. Make a module, prepare each function, optimize, then emit once: emitting
/// rewrites the module. Use one Backend per thread.
///
/// LLVM's errors, the fatal ones too, become InternalError, and its lack of memory std::bad_alloc. To go on
/// after either, hold the module and its context in LeakedOnError.
class Backend {
 public:
  /// x86-64-v3 (AVX2) or x86-64-v4 (AVX-512). Throws UserError for any other.
  static Backend cpu(std::string_view arch);
  /// sm_80, sm_86, sm_89, sm_90, sm_100 or sm_120, at the lowest PTX version that has it, so that the oldest
  /// drivers load it. Throws UserError for any other.
  static Backend cuda(std::string_view arch);

  Backend(Backend&&) noexcept;
  Backend& operator=(Backend&&) noexcept;
  ~Backend();

  std::string arch() const;
  bool is_cuda() const;

  // For CPU backends only.
  int64_t vector_bytes() const;
  int64_t vector_registers() const;
  /// What the code may use, as __builtin_cpu_supports spells it.
  std::vector<std::string> cpu_features() const;

  std::unique_ptr<llvm::Module> new_module(llvm::LLVMContext& context) const;
  /// Sets the attributes that every function needs. A CUDA kernel's calling convention is the caller's to
  /// set.
  void prepare_function(llvm::Function& function) const;
  /// Verifies the module, then cleans it up. Does not inline, unroll or vectorize: the emitter has decided
  /// those.
  void optimize(llvm::Module& module) const;
  /// x86 assembly or PTX.
  std::string assembly(llvm::Module& module) const;
  /// For CPU backends only. Throws InternalError if the code would call a library.
  CodeBlob machine_code(llvm::Module& module) const;

 private:
  Backend(std::string_view triple, std::string_view arch);

  std::unique_ptr<llvm::TargetMachine> machine_;
};

}  // namespace gradplan::codegen
