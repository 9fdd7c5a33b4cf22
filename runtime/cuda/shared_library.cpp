#include "runtime/cuda/shared_library.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <sstream>

namespace gradplan::runtime::cuda {
namespace {

using std::filesystem::path;

std::string from_environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

/// Relative entries are left out, so that no library is ever taken from the working directory.
std::vector<path> folders_in(const char* variable) {
  std::vector<path> folders;
  std::istringstream entries(from_environment(variable));
  for (std::string entry; std::getline(entries, entry, ':');) {
    if (entry.starts_with('/')) folders.emplace_back(entry);
  }
  return folders;
}

std::vector<path> children_of(const path& folder) {
  std::error_code ignored;
  std::vector<path> children(std::filesystem::directory_iterator(folder, ignored), {});
  std::ranges::sort(children);
  return children;
}

/// Those of the Python environment that holds this program, and then of each that is on the PATH.
std::vector<path> python_package_folders() {
  std::error_code ignored;
  std::vector<path> prefixes{std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / ".."};
  for (const path& programs : folders_in("PATH")) prefixes.push_back(programs / "..");
  for (const path& home : folders_in("HOME")) prefixes.push_back(home / ".local");
  std::vector<path> folders = folders_in("PYTHONPATH");
  for (const path& prefix : prefixes) {
    for (const path& python : children_of(prefix.is_absolute() ? prefix / "lib" : path())) {
      if (python.filename().string().starts_with("python3"))
        folders.insert(folders.end(), {python / "site-packages", python / "dist-packages"});
    }
  }
  return folders;
}

/// Those that the loader does not search.
std::vector<path> library_folders() {
  std::vector<path> folders;
  for (const path& packages : python_package_folders()) {
    for (const path& package : children_of(packages / "nvidia")) folders.push_back(package / "lib");
  }
  folders.emplace_back("/usr/local/cuda/lib64");
  return folders;
}

bool is_loaded(const std::string& name) { return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr; }

}  // namespace

std::vector<std::string> places_of(const char* variable, std::initializer_list<const char*> names) {
  if (const std::string chosen = from_environment(variable); !chosen.empty()) return {chosen};
  std::vector<std::string> places(names.begin(), names.end());
  std::ranges::stable_partition(places, is_loaded);
  for (const path& folder : library_folders()) {
    for (const char* name : names) {
      std::error_code is_absent;
      const std::string file = std::filesystem::canonical(folder / name, is_absent);
      if (!is_absent && std::ranges::find(places, file) == places.end()) places.push_back(file);
    }
  }
  return places;
}

std::vector<std::string> places_of_driver() { return places_of("GRADPLAN_CUDA_DRIVER", {"libcuda.so.1"}); }

std::vector<std::string> places_of_blas() {
  return places_of("GRADPLAN_CUBLASLT", {"libcublasLt.so.13", "libcublasLt.so.12"});
}

std::vector<std::string> places_of_dnn() { return places_of("GRADPLAN_CUDNN", {"libcudnn.so.9"}); }

std::vector<std::string> places_of_nccl() { return places_of("GRADPLAN_NCCL", {"libnccl.so.2"}); }

SharedLibrary::SharedLibrary(const std::vector<std::string>& places) {
  for (const std::string& place : places) {
    handle_ = dlopen(place.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (is_open()) return;
    error_ = dlerror();
  }
}

}  // namespace gradplan::runtime::cuda
