#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace llvm {
class Function;
class LLVMContext;
class Module;
class TargetMachine;
}  // namespace llvm

namespace gradplan::codegen {

/// Throws UserError unless the target knows the arch.
void check_arch(std::string_view target, std::string_view arch, const std::vector<std::string>& known);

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
  /// What a target tells LLVM. It must have initialized its own part of LLVM.
  struct Description {
    std::string triple;
    std::string arch;
    std::string more_cleanup;  ///< Passes to add to ours, each after a comma.
    /// Passes of the back end that our code has no use for, by their names on llc's command line.
    std::span<const std::string_view> skipped_passes;
    void (*prepare_function)(llvm::Function&) = nullptr;
    void (*after_cleanup)(llvm::Module&) = nullptr;
  };

  explicit Backend(Description description);
  Backend(Backend&&) noexcept;
  Backend& operator=(Backend&&) noexcept;
  ~Backend();

  std::unique_ptr<llvm::Module> new_module(llvm::LLVMContext& context) const;
  /// Sets the attributes that every function needs.
  void prepare_function(llvm::Function& function) const;
  /// Verifies the module, then cleans it up. Does not inline, unroll or vectorize: the emitter has decided
  /// those.
  void optimize(llvm::Module& module) const;
  /// x86 assembly or PTX.
  std::string assembly(llvm::Module& module) const;
  std::string object_file(llvm::Module& module) const;

 private:
  Description description_;
  std::unique_ptr<llvm::TargetMachine> machine_;
};

}  // namespace gradplan::codegen
