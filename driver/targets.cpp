#include "driver/targets.h"

#include <algorithm>
#include <array>

#include "codegen/cpu/target.h"
#include "codegen/cuda/target.h"

namespace gradplan::driver {
namespace {

struct Registration {
  std::string_view name;
  std::string_view arch_prefix;
  std::unique_ptr<codegen::Target> (*make)(const CompileOptions&);
};

// The first is the default.
constexpr std::array kTargets{Registration{"cpu", "x86", codegen::cpu::make_target},
                              Registration{"cuda", "sm_", codegen::cuda::make_target}};

}  // namespace

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  names.reserve(kTargets.size());
  for (const Registration& target : kTargets) names.emplace_back(target.name);
  return names;
}

std::string target_name(const CompileOptions& options) {
  if (!options.target.empty()) return options.target;
  const auto* implied = std::ranges::find_if(
      kTargets, [&](const Registration& target) { return options.arch.starts_with(target.arch_prefix); });
  return std::string(implied != kTargets.end() ? implied->name : kTargets.front().name);
}

std::unique_ptr<codegen::Target> make_target(const CompileOptions& options) {
  const auto* target = std::ranges::find(kTargets, target_name(options), &Registration::name);
  user_check(target != kTargets.end(), "unknown target '{}'", options.target);
  return target->make(options);
}

}  // namespace gradplan::driver
