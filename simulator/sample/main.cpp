// gradplan-sample: runs a few blocks of each kernel of a CUDA plan of any size, and prints counters.

#include <CLI/CLI.hpp>
#include <map>

#include "plan/launches.h"
#include "plan/plan_file.h"
#include "simulator/fault.h"
#include "simulator/sample/choice.h"
#include "simulator/sample/report.h"
#include "simulator/sample/sparse_launch.h"
#include "support/file.h"

namespace gradplan::simulator {
namespace {

using Json = nlohmann::ordered_json;

/// As for tools/simulate.
constexpr int kFaultStatus = 99;

struct Options {
  std::string path;
  std::vector<std::string> kernels;
  uint64_t seeded_blocks = 2;
  uint64_t seed = 0;
  uint64_t instruction_limit = 20'000'000;
};

/// By kernel: its first launch. One that a tuned launch may take instead gets a launch of its own.
std::map<int64_t, plan::Launch> first_launches(const plan::Plan& plan) {
  std::map<int64_t, plan::Launch> launches;
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants) {
      for (const plan::Launch& launch : variant.launches) {
        if (const auto kernel = plan::kernel_of(launch)) launches.emplace(*kernel, launch);
        const auto* call = std::get_if<plan::TunedCall>(&launch.action);
        if (call == nullptr) continue;
        std::vector<plan::KernelStep> steps = call->kernels;
        if (call->library && call->library->finish) steps.push_back(*call->library->finish);
        for (const plan::KernelStep& step : steps) {
          plan::Launch own{.action = plan::KernelCall{step.kernel}};
          for (const int64_t argument : step.arguments) own.arguments.push_back(launch.arguments[argument]);
          launches.emplace(step.kernel, std::move(own));
        }
      }
    }
  }
  return launches;
}

/// The bytes of a kernel's arguments, over all of its launches in every variant.
double argument_bytes(const plan::Plan& plan, int64_t kernel) {
  long double bytes = 0;
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants) {
      const std::vector<long double> runs = plan::runs_of_launches(variant);
      for (size_t i = 0; i < runs.size(); ++i) {
        if (plan::kernel_of(variant.launches[i]) != kernel) continue;
        for (const plan::Argument& argument : variant.launches[i].arguments)
          bytes += runs[i] * (argument.end - argument.begin);
      }
    }
  }
  return static_cast<double>(bytes);
}

Json sample(SparseDevice& device, const plan::Plan& plan, const plan::Launch& planned,
            const Options& options) {
  const int64_t number = *plan::kernel_of(planned);
  const plan::Kernel& kernel = plan.kernels[number];
  const auto* call = std::get_if<plan::TunedCall>(&planned.action);
  Json result{{"name", kernel.name},
              {"is_library_fallback", call != nullptr && call->library.has_value()},
              {"argument_bytes", argument_bytes(plan, number)},
              {"blocks", kernel.tiles},
              {"threads", kernel.block_threads}};
  try {
    SparseLaunch launch(device, plan, planned);
    Counters counters(launch.kernel());
    SparseLaunch probed(device, plan, planned);
    const std::vector<uint64_t> blocks = choose_blocks(probed, options.seeded_blocks, options.seed);
    result["shared_bytes"] = kernel.scratch_bytes + launch.kernel().static_shared_bytes;
    result["sampled_blocks"] = blocks;
    result["cut_short"] = launch.run(blocks, options.instruction_limit, &counters);
    result.update(report(launch.kernel(), counters));
  } catch (const Fault& fault) {
    report_fault(fault.what());
    result["fault"] = fault.what();
  }
  return result;
}

int sample_plan(const Options& options) {
  const plan::Plan plan = plan::load(options.path);
  user_check(plan.target == plan::Target::cuda, "{} is a plan for the CPU", options.path);
  for (const std::string& name : options.kernels) {
    user_check(std::ranges::count(plan.kernels, name, &plan::Kernel::name) != 0, "{} has no kernel '{}'",
               options.path, name);
  }
  SparseDevice device(plan);
  Json kernels = Json::array();
  bool has_fault = false;
  for (const auto& [index, launch] : first_launches(plan)) {
    if (!options.kernels.empty() && std::ranges::count(options.kernels, plan.kernels[index].name) == 0)
      continue;
    kernels.push_back(sample(device, plan, launch, options));
    has_fault = has_fault || kernels.back().contains("fault");
  }
  write_standard_output(Json{{"kernels", kernels}}.dump(2) + "\n");
  return has_fault ? kFaultStatus : 0;
}

int parse_and_run(int argc, char** argv) {
  CLI::App app("Runs the first, the last and a few other blocks of each kernel on the simulator.",
               "gradplan-sample");
  Options options;
  app.option_defaults()->always_capture_default();
  app.add_option("PLAN", options.path, "A .gplan file for CUDA")->required();
  app.add_option("--kernel", options.kernels, "Only this kernel; may be repeated")->allow_extra_args(false);
  app.add_option("--blocks", options.seeded_blocks, "How many other blocks")->check(CLI::NonNegativeNumber);
  app.add_option("--seed", options.seed, "Chooses them");
  app.add_option("--limit", options.instruction_limit,
                 "The most instructions that a block's warps run in all")
      ->check(CLI::PositiveNumber);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : usage_error("gradplan-sample", error.what());
  }
  try {
    return sample_plan(options);
  } catch (const Fault& fault) {
    report_fault(fault.what());
    return kFaultStatus;
  }
}

}  // namespace
}  // namespace gradplan::simulator

int main(int argc, char** argv) {
  return gradplan::run_program("gradplan-sample",
                               [&] { return gradplan::simulator::parse_and_run(argc, argv); });
}
