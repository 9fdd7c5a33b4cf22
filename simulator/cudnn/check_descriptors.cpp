// Usage: gradplan-check-cudnn LIBCUDNN PLAN...
// Has the real cuDNN check the description of each of the plans' convolutions, which needs no GPU.

#include <dlfcn.h>

#include <span>

#include "plan/launches.h"
#include "plan/plan_file.h"
#include "runtime/cuda/cudnn/session.h"

namespace gradplan {
namespace {

void* open(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (library == nullptr) user_error("{}", dlerror());
  return library;
}

int check(const char* library_path, std::span<char*> plans) {
  void* library = open(library_path);
  const auto fault_of = reinterpret_cast<decltype(&runtime::cuda::gradplan_check_convolution)>(
      dlsym(open(GRADPLAN_CUDNN_MODULE), "gradplan_check_convolution"));
  int accepted = 0;
  const auto check_launch = [&](const plan::Variant& variant, const plan::Launch& launch) {
    const auto* call = std::get_if<plan::TunedCall>(&launch.action);
    const auto* convolution = call != nullptr && call->library
                                  ? std::get_if<plan::LibraryConvolution>(&call->library->operation)
                                  : nullptr;
    if (convolution == nullptr) return;
    const DType dtype = variant.buffers[launch.arguments[call->library->arguments[0]].buffer].type.dtype;
    const std::string fault = fault_of(library, convolution, dtype);
    user_check(fault.empty(), launch.origin, "{}", fault);
    plan::LibraryConvolution spoiled = *convolution;
    spoiled.padding_after[0] += spoiled.stride[0];
    user_check(*fault_of(library, &spoiled, dtype) != '\0', launch.origin,
               "the library takes a wrong padding too");
    ++accepted;
  };
  for (const char* path : plans) {
    for (const plan::Plan plan = plan::load(path); const plan::Entry& entry : plan.entries) {
      for (const plan::Variant& variant : entry.variants) {
        for (const plan::Launch& launch : variant.launches) check_launch(variant, launch);
      }
    }
  }
  fmt::print("cuDNN accepts all {} convolutions\n", accepted);
  return 0;
}

}  // namespace
}  // namespace gradplan

int main(int argc, char** argv) {
  constexpr const char* kName = "gradplan-check-cudnn";
  if (argc < 3) return gradplan::usage_error(kName, "expected LIBCUDNN PLAN...");
  return gradplan::run_program(kName,
                               [&] { return gradplan::check(argv[1], std::span(argv + 2, argc - 2)); });
}
