// Loads the driver as the runtime does, launches a kernel with the body in argv[1], ignores every error and
// exits without waiting.

#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <cstdlib>
#include <string>

namespace {

template <class Function>
Function find(const char* name, int version) {
  void* library = dlopen(std::getenv("GRADPLAN_CUDA_DRIVER"), RTLD_NOW);
  void* function = nullptr;
  reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"))(name, &function,
                                                                                       version, 0, nullptr);
  return reinterpret_cast<Function>(function);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const std::string text =
      ".version 7.0 .target sm_80 .address_size 64 .entry k() {" + std::string(argv[1]) + "}";
  CUcontext context = nullptr;
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  find<PFN_cuInit_v2000>("cuInit", 2000)(0);
  find<PFN_cuDevicePrimaryCtxRetain_v7000>("cuDevicePrimaryCtxRetain", 7000)(&context, 0);
  find<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent", 4000)(context);
  find<PFN_cuModuleLoadData_v2000>("cuModuleLoadData", 2000)(&module, text.c_str());
  find<PFN_cuModuleGetFunction_v2000>("cuModuleGetFunction", 2000)(&function, module, "k");
  find<PFN_cuLaunchKernel_v4000>("cuLaunchKernel", 4000)(function, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr,
                                                         nullptr);
  return 0;
}
