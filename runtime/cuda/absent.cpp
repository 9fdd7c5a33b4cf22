// Takes the CUDA executor's place in a build without the toolkit.

#include "runtime/executor.h"

namespace gradplan::runtime {

std::unique_ptr<Executor> make_cuda_executor(const plan::Plan& /*plan*/, const Options& /*options*/,
                                             Trace& /*trace*/) {
  user_error(
      "the plan is for cuda, but this gradplan was built without the CUDA toolkit; build it with the "
      "toolkit, or "
      "compile with --target cpu");
}

}  // namespace gradplan::runtime
