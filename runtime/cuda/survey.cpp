#include "runtime/survey.h"

#include <link.h>

#include "runtime/cuda/blas.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/dnn.h"
#include "runtime/cuda/shared_library.h"
#include "support/units.h"

namespace gradplan::runtime {
namespace {

using namespace cuda;

/// 0 if the library lacks the function.
size_t version_of(const SharedLibrary& library, const char* name) {
  size_t (*get)() = nullptr;
  return library.find(name, get) ? get() : 0;
}

/// The same for a function that writes the version to its argument.
size_t written_version_of(const SharedLibrary& library, const char* name) {
  int (*get)(int*) = nullptr;
  int version = 0;
  if (library.find(name, get)) get(&version);
  return version;
}

std::string dotted(size_t version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::string describe(const SharedLibrary& library, const std::string& version) {
  if (!library.is_open()) return fmt::format("not found ({})", library.error());
  const link_map* map = nullptr;
  dlinfo(library.handle(), RTLD_DI_LINKMAP, static_cast<void*>(&map));
  return fmt::format("{}, {}", version, map->l_name);
}

bool sees_no_gpu(const SharedLibrary& driver) {
  PFN_cuInit_v2000 init = nullptr;
  const CUresult result = driver.find("cuInit", init) ? init(0) : CUDA_ERROR_NO_DEVICE;
  return result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY;
}

std::string describe(const Device& device) {
  const Device::Scope scope(device);
  size_t free = 0;
  size_t total = 0;
  device.driver().check(device.driver().memory_get_info(&free, &total), "query the GPU's memory");
  return fmt::format("{}, {} free of {}", device.kind(), format_bytes(free), format_bytes(total));
}

/// Runs `describe`, and notes what it gives or why it failed.
void note(CudaSurvey& survey, const std::string& subject, const std::function<std::string()>& describe) {
  try {
    survey.findings.push_back({subject, describe()});
  } catch (const UserError& error) {
    survey.findings.push_back({subject, error.what()});
  }
}

void survey_gpus(CudaSurvey& survey) {
  const SharedLibrary library(places_of_driver());
  const size_t version = written_version_of(library, "cuDriverGetVersion");
  survey.findings.push_back(
      {"Driver", describe(library, fmt::format("for CUDA {}.{}", version / 1000, version % 1000 / 10))});
  int count = 0;
  note(survey, "GPUs", [&] {
    if (!sees_no_gpu(library)) count = Driver().devices;
    return count == 0 ? "none" : std::to_string(count);
  });
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    note(survey, fmt::format("GPU {}", ordinal), [&] {
      const Device device(ordinal);
      std::string description = describe(device);
      survey.gpus.push_back({ordinal, device.capability()});
      return description;
    });
  }
}

/// Whether a library starts can be told only with a GPU, whose context must be current.
std::string describe_blas(bool has_gpu) {
  const std::vector<std::string> places = places_of_blas();
  const size_t started = has_gpu ? Blas().version() : 0;
  for (const std::string& place : places) {
    const SharedLibrary library({place});
    const size_t version = version_of(library, "cublasLtGetVersion");
    if (!library.is_open() || (started != 0 && version != started)) continue;
    return describe(library, dotted(version)) +
           (has_gpu && started == 0 ? "; unused: it does not start" : "");
  }
  return describe(SharedLibrary(places), "");
}

std::string describe_dnn(bool has_gpu) {
  const SharedLibrary library(places_of_dnn());
  std::string text = describe(library, dotted(version_of(library, "cudnnGetVersion")));
  if (!has_dnn_module()) return fmt::format("{}; unused: this gradplan lacks {}", text, kDnnModule);
  if (library.is_open() && has_gpu && open_dnn() == nullptr)
    return text + "; unused: it is older than 9.2, or does not start";
  return text;
}

}  // namespace

CudaSurvey survey_cuda() {
  CudaSurvey survey;
  survey_gpus(survey);
  const auto with_first_gpu = [&](std::string (*describe)(bool)) {
    if (survey.gpus.empty()) return describe(false);
    const Device device(survey.gpus.front().ordinal);
    const Device::Scope scope(device);
    return describe(true);
  };
  note(survey, "cuBLASLt", [&] { return with_first_gpu(describe_blas); });
  note(survey, "cuDNN", [&] { return with_first_gpu(describe_dnn); });
  const SharedLibrary nccl(places_of_nccl());
  survey.findings.push_back({"NCCL", describe(nccl, dotted(written_version_of(nccl, "ncclGetVersion")))});
  return survey;
}

}  // namespace gradplan::runtime
