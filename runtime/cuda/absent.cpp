// Takes the CUDA runtime's place in a build without the toolkit.

#include "runtime/embedded_runner.h"
#include "runtime/executor.h"
#include "runtime/pins.h"
#include "runtime/survey.h"

namespace gradplan::runtime {
namespace {

[[noreturn]] void refuse() {
  user_error(
      "the plan is for cuda, but this gradplan was built without the CUDA toolkit; build it with the "
      "toolkit, "
      "or compile with --target cpu");
}

}  // namespace

std::unique_ptr<Executor> make_cuda_executor(const plan::Plan& /*plan*/, const Options& /*options*/,
                                             Trace& /*trace*/) {
  refuse();
}

void pin_ways(plan::Plan& /*plan*/, const Options& /*options*/) { refuse(); }

std::unique_ptr<EmbeddedRunner> make_cuda_runner(const plan::Plan& /*plan*/, const Options& /*options*/,
                                                 std::span<const Placement> /*placements*/) {
  refuse();
}

std::shared_ptr<std::byte> allocate_pinned(int /*device*/, int64_t /*bytes*/) { refuse(); }

CudaSurvey survey_cuda() {
  return {.findings = {{"GPU", "this gradplan was built without the CUDA toolkit"}}};
}

}  // namespace gradplan::runtime
