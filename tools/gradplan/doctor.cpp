#include <gnu/libc-version.h>
#include <spawn.h>
#include <sys/auxv.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "driver/targets.h"
#include "runtime/cpu/cores.h"
#include "runtime/survey.h"
#include "support/file.h"
#include "support/units.h"
#include "tools/gradplan/commands.h"
#include "tools/gradplan/trial_step.h"

namespace gradplan::commands {
namespace {

/// The step's values are below 1, and f32 rounds them by about 1e-7.
constexpr double kTolerance = 1e-5;

constexpr std::string_view kDescribePython = R"py(
import importlib, sys
def show(subject, text): print(subject.ljust(16) + text, flush=True)
show("Python", sys.version.split()[0] + ", " + sys.executable)
for subject, name in ("PyTorch", "torch"), ("Package", "gradplan"):
    try:
        module = importlib.import_module(name)
        show(subject, "{} {}, {}".format(name, module.__version__, module.__path__[0]))
    except Exception as error:
        show(subject, "cannot import {} ({})".format(name, error))
)py";

void show(std::string_view subject, std::string_view text) {
  write_standard_output(fmt::format("{:16}{}\n", subject, text));
}

std::string describe_system() {
  utsname system{};
  uname(&system);
  return fmt::format("{} {}, glibc {}", system.sysname, system.release, gnu_get_libc_version());
}

std::string cpu_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("model name")) return line.substr(line.find(':') + 2);
  }
  return "unknown";
}

/// That of the environment which holds this program or the link to it, and else the PATH's.
std::string python_program() {
  const std::filesystem::path program = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  const std::filesystem::path beside = std::filesystem::absolute(program).replace_filename("python3");
  return access(beside.c_str(), X_OK) == 0 ? beside.string() : "python3";
}

void show_python() {
  std::string python = python_program();
  std::string option = "-c";
  std::string script(kDescribePython);
  const std::array<char*, 4> arguments{python.data(), option.data(), script.data(), nullptr};
  pid_t child = 0;
  int status = 0;
  if (posix_spawnp(&child, python.c_str(), nullptr, nullptr, arguments.data(), environ) != 0) {
    show("PyTorch", "not found: there is no python3");
  } else if (waitpid(child, &status, 0) == child && status != 0) {
    show("PyTorch", fmt::format("unknown: {} failed", python));
  }
}

/// The options with their arch named, if the compiler has such a target.
std::optional<CompileOptions> resolved(CompileOptions options) {
  try {
    options.arch = driver::make_target(options)->empty_plan().arch;
    return options;
  } catch (const UserError&) {
    return std::nullopt;
  }
}

/// For the newest arch that the GPU runs.
std::optional<CompileOptions> options_for(const runtime::CudaSurvey::Gpu& gpu) {
  for (int capability = gpu.capability; capability > 0; --capability) {
    if (auto options = resolved({.arch = fmt::format("sm_{}", capability)})) return options;
  }
  return std::nullopt;
}

/// False if it fails. A target that cannot be used has no options, and does not fail.
bool try_step(std::string_view subject, const std::optional<CompileOptions>& options, int device,
              std::string_view need) {
  if (!options) {
    show(subject, fmt::format("not usable: gradplan needs {}", need));
    return true;
  }
  try {
    const double error = trial_step_error(*options, device);
    const bool agrees = error <= kTolerance;
    show(subject, fmt::format("{}: compiled for {}, it differs from the interpreter by {:.0e}",
                              agrees ? "ok" : "FAILED", options->arch, error));
    return agrees;
  } catch (const std::exception& error) {
    show(subject, fmt::format("FAILED: {}", error.what()));
    return false;
  }
}

}  // namespace

void doctor() {
  show("gradplan", GRADPLAN_VERSION);
  show("System", describe_system());
  show("CPU", fmt::format("{}, {}", cpu_name(), counted(available_cores(), "core")));
  const runtime::CudaSurvey cuda = runtime::survey_cuda();
  for (const auto& [subject, text] : cuda.findings) show(subject, text);
  show_python();

  int failures = try_step("Step on CPU", resolved({.max_threads = available_cores()}), 0, "AVX2") ? 0 : 1;
  for (const runtime::CudaSurvey::Gpu& gpu : cuda.gpus) {
    const std::string subject = fmt::format("Step on GPU {}", gpu.ordinal);
    failures += try_step(subject, options_for(gpu), gpu.ordinal, "sm_80 or newer") ? 0 : 1;
  }
  user_check(failures == 0, "the step failed on {}", counted(failures, "target"));
}

}  // namespace gradplan::commands
