#include "driver/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "driver/targets.h"
#include "plan/collectives.h"
#include "plan/validate.h"
#include "support/parse_number.h"
#include "support/suggest.h"
#include "support/units.h"

namespace gradplan::driver {
namespace {

using enum Option::Kind;
using Setter = decltype(Option::set);

constexpr int64_t kMaxThreads = 4096;

template <class Flag>
Option flag_option(const char* name, Flag CompileOptions::* field, const char* help) {
  return {name, flag,
          help, 0,
          {},   [=](CompileOptions& options, const std::string& value) {
            options.*field = value == "true"; }};
}

Option count_option(const char* name, int64_t CompileOptions::* field, int64_t highest, const char* help) {
  return {name, count, help, highest, {}, [=](CompileOptions& options, const std::string& value) {
            options.*field = parse_number<int64_t>(value).value_or(0);
            user_check(options.*field >= 1 && options.*field <= highest,
                       "'{}' is not a whole number from 1 to {}", value, highest);
          }};
}

Option bytes_option(const char* name, std::optional<int64_t> CompileOptions::* field, const char* help) {
  return {name, bytes, help, 0, {}, [=](CompileOptions& options, const std::string& value) {
            options.*field = parse_number<int64_t>(value);  // Exact, even past 2^53.
            if ((options.*field).value_or(-1) < 0) options.*field = parse_bytes(value);
            user_check((options.*field).has_value(), "'{}' is not a size such as 512MiB or 2GB", value);
          }};
}

Option choice_option(const char* name, const std::vector<std::string>& choices, const Setter& set,
                     const char* help) {
  return {name, choice, help, 0, choices, [=](CompileOptions& options, const std::string& value) {
            user_check(std::ranges::count(choices, value) > 0, "'{}' is not one of {}{}", value,
                       fmt::join(choices, ", "), did_you_mean(value, choices));
            set(options, value);
          }};
}

Precision precision_named(const std::string& name) { return parse_precision(name).value_or(Precision::f32); }

std::vector<Option> declare_options() {
  const std::vector<std::string> precisions(kPrecisionNames.begin(), kPrecisionNames.end());
  return {
      choice_option(
          "target", target_names(), [](auto& options, const auto& value) { options.target = value; },
          "What runs the plan (default: cpu)"),
      {.name = "arch",
       .help = "x86-64-v3, x86-64-v4, sm_80, sm_90... (default: this CPU's, or sm_80)",
       .set = [](auto& options, const auto& value) { options.arch = value; }},
      choice_option(
          "precision", precisions,
          [](auto& options, const auto& value) { options.precision = precision_named(value); },
          "How far products may round their operands (default: f32)"),
      // It follows `precision`, which it overrides. PyTorch has a flag of its own for convolutions.
      choice_option(
          "convolution_precision", precisions,
          [](auto& options, const auto& value) { options.precision.convolutions = precision_named(value); },
          ""),
      bytes_option("memory_budget", &CompileOptions::memory_budget,
                   "Refuse a plan that needs more, such as 2GiB"),
      bytes_option("host_budget", &CompileOptions::host_budget,
                   "The most host memory that a CUDA plan may move tensors to (default: any)"),
      count_option("max_threads", &CompileOptions::max_threads, kMaxThreads,
                   "The most CPU threads that may run it (default: the available cores)"),
      flag_option("check_finite", &CompileOptions::check_finite,
                  "Fail a step whose loss or gradient is infinite or NaN"),
      flag_option("trace_nan", &CompileOptions::trace_nan,
                  "Fail a step that gives a NaN, and name the op that made it (slow)"),
      count_option("streams", &CompileOptions::streams, plan::kMaxStreams,
                   "The most CUDA streams that a step may use (default: 4)"),
      count_option("replicas", &CompileOptions::replicas, plan::kMaxReplicas,
                   "Train in N processes, each on its own batch (default: 1)"),
      flag_option("shard_optimizer", &CompileOptions::shard_optimizer,
                  "Give each replica a part of the optimizer's state"),
      flag_option("shard_parameters", &CompileOptions::shard_parameters,
                  "Give each replica a part of the parameters too"),
  };
}

}  // namespace

const std::vector<Option>& all_options() {
  static const std::vector<Option> options = declare_options();
  return options;
}

std::string describe_options() {
  constexpr std::array kKindNames{"flag", "count", "bytes", "choice", "text"};
  nlohmann::json described;
  for (const Option& option : all_options()) {
    described[option.name] = {{"kind", kKindNames.at(static_cast<size_t>(option.kind))},
                              {"highest", option.highest},
                              {"choices", option.choices}};
  }
  return described.dump();
}

CompileOptions parse_options(std::string_view json) {
  nlohmann::json given = nlohmann::json::parse(json);
  CompileOptions options;
  for (const Option& option : all_options()) {
    const auto value = given.find(option.name);
    if (value == given.end()) continue;
    option.set(options, value->is_string() ? value->get<std::string>() : value->dump());
    given.erase(value);
  }
  for (const auto& [name, value] : given.items()) {
    if (name == "state_layouts") {
      value.get_to(options.state_layouts);
    } else if (name == "sharded_state" || name == "host_state") {
      value.get_to(name == "host_state" ? options.host_state : options.sharded_state);
    } else {
      user_check(name == "costs", "unknown option '{}'", name);
      value.get_to(options.costs);
    }
  }
  return options;
}

}  // namespace gradplan::driver
