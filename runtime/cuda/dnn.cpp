#include "runtime/cuda/dnn.h"

#include <filesystem>

#include "runtime/cuda/shared_library.h"

namespace gradplan::runtime::cuda {
namespace {

/// Beside the program or library that holds this code: in a build, an installation or a wheel.
std::vector<std::string> places_of_module() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&open_dnn), &self);
  std::error_code ignored;
  std::vector<std::string> places;
  for (const char* file :
       {self.dli_fname != nullptr && *self.dli_fname == '/' ? self.dli_fname : "", "/proc/self/exe"}) {
    const std::filesystem::path folder = std::filesystem::canonical(file, ignored).parent_path();
    if (folder.empty()) continue;
    for (const char* way : {".", "lib", "gradplan", "../lib", "../lib/gradplan", "../../lib"})
      places.push_back(folder / way / kDnnModule);
  }
  return places;
}

}  // namespace

bool has_dnn_module() { return SharedLibrary(places_of_module()).is_open(); }

std::unique_ptr<DnnSession> open_dnn() {
  decltype(&gradplan_open_dnn_session) open = nullptr;
  if (!SharedLibrary(places_of_module()).find("gradplan_open_dnn_session", open)) return nullptr;
  // Its parts find each other by name, so a process can have only one copy.
  const SharedLibrary library(places_of_dnn());
  return std::unique_ptr<DnnSession>(library.is_open() ? open(library.handle()) : nullptr);
}

}  // namespace gradplan::runtime::cuda
