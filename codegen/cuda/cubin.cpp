#include "codegen/cuda/cubin.h"

#include <llvm/Support/FileSystem.h>
#include <llvm/Support/FileUtilities.h>
#include <llvm/Support/Program.h>

#include <cstdlib>

#include "support/compile_monitor.h"
#include "support/error.h"
#include "support/file.h"

namespace gradplan::codegen::cuda {
namespace {

class TemporaryFile {
 public:
  explicit TemporaryFile(llvm::StringRef suffix) {
    const std::error_code error = llvm::sys::fs::createTemporaryFile("gradplan", suffix, path_);
    user_check(!error, "cannot make a temporary file for ptxas: {}", error.message());
    remover_.setFile(path_);
  }

  std::string path() const { return std::string(path_); }

 private:
  llvm::SmallString<128> path_;
  llvm::FileRemover remover_;
};

}  // namespace

void add_cubin(plan::Plan& plan) {
  const char* named = std::getenv("GRADPLAN_PTXAS");
  if (plan.target != plan::Target::cuda || plan.kernels.empty() || (named != nullptr && *named == '\0'))
    return;
  const llvm::ErrorOr<std::string> ptxas = llvm::sys::findProgramByName(named != nullptr ? named : "ptxas");
  const Activity activity("ptxas");
  if (ptxas) {
    const TemporaryFile ptx("ptx");
    const TemporaryFile cubin("cubin");
    write_file_atomically(ptx.path(), plan.code);
    const llvm::StringRef nowhere;
    if (llvm::sys::ExecuteAndWait(*ptxas, {*ptxas, "-arch", plan.arch, ptx.path(), "-o", cubin.path()},
                                  std::nullopt, {nowhere, nowhere, nowhere}) == 0) {
      const SharedBytes made = map_file(cubin.path());
      plan.cubin.assign(made.view.begin(), made.view.end());
    }
  }
  user_check(named == nullptr || !plan.cubin.empty(), "GRADPLAN_PTXAS is '{}', which made no cubin for {}",
             named != nullptr ? named : "", plan.arch);
}

}  // namespace gradplan::codegen::cuda
