#include "plan/report.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "plan/collectives.h"
#include "plan/explain.h"
#include "plan/peak.h"
#include "plan/plan_file.h"
#include "support/strides.h"
#include "support/units.h"

namespace gradplan::plan {
namespace {

using Json = nlohmann::ordered_json;

const char* target_name(Target target) { return target == Target::cuda ? "cuda" : "cpu"; }

int64_t total_bytes(const std::vector<Slot>& slots) {
  int64_t bytes = 0;
  for (const Slot& slot : slots) bytes += spanned_bytes(slot.type, slot.strides);
  return bytes;
}

/// Sums `amount` over the launches of a step, each as often as it runs. The sum stops at the largest int64_t.
int64_t step_total(const Variant& variant, const std::function<int64_t(const Launch&)>& amount) {
  const std::vector<long double> repeats = runs_of_launches(variant);
  long double total = 0;
  for (size_t index = 0; index < repeats.size(); ++index)
    total += repeats[index] * amount(variant.launches[index]);
  return static_cast<int64_t>(std::min<long double>(total, INT64_MAX));
}

int64_t total_flops(const Variant& variant) {
  return step_total(variant, [](const Launch& launch) { return launch.flops; });
}

int64_t recomputed_flops(const Variant& variant) {
  return step_total(variant, [](const Launch& launch) { return launch.recomputed_flops; });
}

int64_t total_launches(const Variant& variant) {
  return step_total(variant, [](const Launch&) { return int64_t{1}; });
}

int64_t total_collectives(const Variant& variant) {
  return step_total(variant, [](const Launch& launch) { return int64_t{launch.collective.has_value()}; });
}

int64_t total_sent_bytes(const Plan& plan, const Variant& variant) {
  return step_total(variant, [&](const Launch& launch) {
    return launch.collective ? sent_bytes(*launch.collective, plan.replicas) : 0;
  });
}

int64_t stream_count(const Variant& variant) {
  std::set<int64_t> streams;
  for (const Launch& launch : variant.launches) streams.insert(launch.stream);
  return std::ssize(streams);
}

int64_t wait_count(const Variant& variant) {
  return step_total(variant, [](const Launch& launch) -> int64_t { return std::ssize(launch.waits); });
}

Json tensor_json(const std::string& name, const TensorType& type) {
  return {{"name", name}, {"dtype", to_string(type.dtype)}, {"shape", type.shape}};
}

Json slots_json(const std::vector<Slot>& slots) {
  Json list = Json::array();
  for (const Slot& slot : slots) list.push_back(tensor_json(slot.name, slot.type));
  return list;
}

Json shares_json(const std::vector<LineShare>& shares, const char* amount, const char* parts) {
  Json list = Json::array();
  for (const LineShare& share : shares)
    list.push_back({{"source", share.source}, {amount, share.amount}, {parts, share.parts}});
  return list;
}

Json variant_json(const Plan& plan, const Variant& variant) {
  Json sizes = Json::object();
  for (const Size& size : variant.sizes) sizes[size.name] = size.value;
  return {{"sizes", sizes},
          {"inputs", slots_json(variant.inputs)},
          {"outputs", slots_json(variant.outputs)},
          {"live_bytes", variant.live_bytes},
          {"flops", total_flops(variant)},
          {"recomputed_flops", recomputed_flops(variant)},
          {"moved_bytes", step_total(variant, moved_bytes)},
          {"kernels", total_launches(variant)},
          {"streams", stream_count(variant)},
          {"waits", wait_count(variant)},
          {"collectives", total_collectives(variant)},
          {"sent_bytes", total_sent_bytes(plan, variant)},
          {"peak_launch", peak_of(variant).launch},
          {"peak_by_line", shares_json(peak_by_line(variant), "bytes", "buffers")},
          {"recomputed_by_line", shares_json(recomputation_by_line(variant), "flops", "launches")}};
}

Json entry_json(const Plan& plan, const Entry& entry) {
  Json result = variant_json(plan, entry.variants[0]);
  result["trains"] = trains(plan, entry);
  result["buffers"] = Json::array();
  for (const Buffer& buffer : entry.variants[0].buffers) {
    if (buffer.space != Space::arena) continue;
    result["buffers"].push_back({{"name", buffer.name},
                                 {"offset", buffer.offset},
                                 {"bytes", buffer.bytes},
                                 {"first", buffer.first},
                                 {"last", buffer.last},
                                 {"source", source_line(buffer.origin)}});
  }
  for (const Variant& variant : entry.variants) result["variants"].push_back(variant_json(plan, variant));
  return result;
}

std::string slots_text(const std::vector<Slot>& slots) {
  std::string text;
  for (const Slot& slot : slots) text += (text.empty() ? "" : ", ") + slot.name + ": " + to_string(slot.type);
  return text.empty() ? "none" : text;
}

/// A row for each of the largest shares, and one for the rest.
std::string shares_text(const std::vector<LineShare>& shares, int64_t whole,
                        std::string (*format_amount)(int64_t),
                        const std::function<std::string(const LineShare&)>& name_largest) {
  constexpr size_t kRows = 8;
  const auto figures = [&](int64_t amount) {
    return fmt::format(
        "    {:>9}  {:>5.1f}%  ", format_amount(amount),
        100 * static_cast<double>(amount) / static_cast<double>(std::max({whole, amount, int64_t{1}})));
  };
  const auto shown = std::span(shares).first(shares.size() <= kRows ? shares.size() : kRows - 1);
  size_t width = 0;
  for (const LineShare& share : shown) width = std::max(width, share.source.size());
  std::string text;
  for (const LineShare& share : shown) {
    text += fmt::format("{}{:<{}}  {}{}\n", figures(share.amount), share.source, width, name_largest(share),
                        share.parts > 1 ? fmt::format(" and {} more", share.parts - 1) : "");
  }
  if (shown.size() == shares.size()) return text;
  int64_t rest = 0;
  for (const LineShare& share : std::span(shares).subspan(shown.size()))
    rest += std::min(share.amount, INT64_MAX - rest);
  return text + fmt::format("{}{} more lines\n", figures(rest), shares.size() - shown.size());
}

std::string peak_text(const Variant& variant) {
  const std::vector<LineShare> shares = peak_by_line(variant);
  if (shares.empty()) return "";
  const int64_t launch = peak_of(variant).launch;
  return fmt::format("  at the peak, in launch {} ({}), the arena holds\n", launch,
                     source_line(variant.launches[launch].origin)) +
         shares_text(shares, variant.live_bytes, format_bytes, [&](const LineShare& share) {
           const Buffer& largest = variant.buffers[share.largest];
           return largest.name + ": " + to_string(largest.type);
         });
}

std::string recomputation_text(const Plan& plan, const Variant& variant) {
  const std::vector<LineShare> shares = recomputation_by_line(variant);
  if (shares.empty()) return "";
  return "  recomputed operations, and their part of the step\n" +
         shares_text(
             shares, total_flops(variant),
             [](int64_t flops) { return format_quantity(static_cast<double>(flops)); },
             [&](const LineShare& share) {
               return std::string(name_of(plan, variant.launches[share.largest]));
             });
}

std::string variant_text(const Plan& plan, const Entry& entry, const Variant& variant) {
  std::string text = "\nentry " + title_of(entry, variant);
  text += fmt::format("\n  inputs   {}\n  outputs  {}\n", slots_text(variant.inputs),
                      slots_text(variant.outputs));
  text += fmt::format("  step     {} on {}, {} operations", counted(total_launches(variant), "kernel"),
                      counted(stream_count(variant), "stream"),
                      format_quantity(static_cast<double>(total_flops(variant))));
  if (recomputed_flops(variant) > 0) {
    text += fmt::format(" ({} recomputed)", format_quantity(static_cast<double>(recomputed_flops(variant))));
  }
  text += fmt::format(", at most {} of the arena live\n", format_bytes(variant.live_bytes));
  if (has_collectives(variant)) {
    text += fmt::format("  exchange {}, in which a replica sends {}\n",
                        counted(total_collectives(variant), "collective"),
                        format_bytes(total_sent_bytes(plan, variant)));
  }
  return text + peak_text(variant) + recomputation_text(plan, variant);
}

std::string state_text(const Plan& plan) {
  size_t width = 0;
  int64_t trained = 0;
  int64_t optimizer_tensors = 0;
  std::vector<const StateVariable*> listed;
  std::string hyperparameters;
  for (const StateSlot& slot : plan.state) {
    const StateVariable& variable = slot.variable;
    if (variable.role == StateRole::parameter) trained += variable.type.elements();
    if (variable.role == StateRole::optimizer) ++optimizer_tensors;
    if (variable.role == StateRole::hyperparameter) {
      hyperparameters += fmt::format("  {} = {}\n", variable.name, variable.initializer.a);
    }
    if (variable.role == StateRole::parameter || variable.role == StateRole::buffer) {
      listed.push_back(&variable);
      width = std::max(width, variable.name.size());
    }
  }
  std::string text = fmt::format("\nstate: {}, {}\n", counted(trained, "trained value"),
                                 counted(optimizer_tensors, "optimizer tensor"));
  for (const StateVariable* variable : listed) {
    text += fmt::format("  {:<{}}  {:<9}  {}\n", variable->name, width, to_string(variable->role),
                        to_string(variable->type));
  }
  return hyperparameters.empty() ? text
                                 : text + "\nhyperparameters (change them with --set)\n" + hyperparameters;
}

}  // namespace

int64_t scratch_bytes_per_thread(const Plan& plan) {
  if (plan.target != Target::cpu) return 0;
  int64_t bytes = 0;
  for (const Kernel& kernel : plan.kernels) bytes = std::max(bytes, kernel.scratch_bytes);
  return round_up(bytes, alignment(plan.target));
}

std::array<std::pair<const char*, int64_t>, 5> MemoryUse::parts() const {
  return {{{"state", state},
           {"arena", arena},
           {"inputs and outputs", inputs_and_outputs},
           {"constants", constants},
           {"workspaces", workspaces}}};
}

MemoryUse memory_use(const Plan& plan) {
  MemoryUse use{.constants = std::ssize(plan.constants),
                .arena = plan.arena_bytes,
                .workspaces = scratch_bytes_per_thread(plan) * plan.max_threads};
  for (const StateSlot& state : plan.state) use.state += spanned_bytes(state.variable.type, state.strides);
  for (const Entry& entry : plan.entries) {
    for (const Variant& variant : entry.variants) {
      use.inputs_and_outputs =
          std::max(use.inputs_and_outputs, total_bytes(variant.inputs) + total_bytes(variant.outputs));
      if (plan.target == Target::cuda) use.workspaces = std::max(use.workspaces, total_bytes(variant.inputs));
    }
  }
  return use;
}

int64_t peak_bytes(const Plan& plan) { return memory_use(plan).total(); }

bool trains(const Plan& plan, const Entry& entry) {
  const Variant& variant = entry.variants[0];
  const auto writes_parameter = [&](const Argument& argument) {
    const Buffer& buffer = variant.buffers[argument.buffer];
    return argument.access != Access::read && buffer.space == Space::state &&
           plan.state[buffer.slot].variable.role == StateRole::parameter;
  };
  return std::ranges::any_of(variant.launches, [&](const Launch& launch) {
    return std::ranges::any_of(launch.arguments, writes_parameter);
  });
}

std::string title_of(const Entry& entry, const Variant& variant) {
  std::string title = entry.name;
  for (const Size& size : variant.sizes) title += fmt::format(" {}={}", size.name, size.value);
  return title;
}

std::string report_json(const Plan& plan) {
  const MemoryUse use = memory_use(plan);
  Json report{{"format", kFormatVersion},
              {"target", target_name(plan.target)},
              {"arch", plan.arch},
              {"cpu_features", plan.cpu_features},
              {"max_threads", plan.max_threads},
              {"replicas", plan.replicas},
              {"peak_bytes", use.total()},
              {"state_bytes", use.state},
              {"input_output_bytes", use.inputs_and_outputs},
              {"constant_bytes", use.constants},
              {"arena_bytes", use.arena},
              {"workspace_bytes", use.workspaces},
              {"code_bytes", plan.code.size()},
              {"hyperparameters", Json::object()},
              {"state", Json::array()}};
  for (const StateSlot& slot : plan.state) {
    const StateVariable& variable = slot.variable;
    if (variable.role == StateRole::hyperparameter)
      report["hyperparameters"][variable.name] = variable.initializer.a;
    Json& listed = report["state"].emplace_back(tensor_json(variable.name, variable.whole_type()));
    listed["role"] = to_string(variable.role);
    if (variable.is_sharded()) listed["shard"] = variable.type.elements();
  }
  for (const Entry& entry : plan.entries) report["entries"][entry.name] = entry_json(plan, entry);
  return report.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string report_text(const Plan& plan) {
  const MemoryUse use = memory_use(plan);
  std::string text = fmt::format("target: {} {}", target_name(plan.target), plan.arch);
  if (plan.target == Target::cpu) text += ", up to " + counted(plan.max_threads, "thread");
  if (plan.replicas > 1) text += fmt::format(", in each of {} replicas", plan.replicas);
  text += fmt::format(", {} of code\n\npeak memory: {}\n", format_bytes(std::ssize(plan.code)),
                      format_bytes(use.total()));
  for (const auto& [label, bytes] : use.parts()) {
    text += fmt::format("  {:<18}  {:>9}\n", label, format_bytes(bytes));
  }
  if (!plan.state.empty()) text += state_text(plan);
  for (const Entry& entry : plan.entries) {
    for (const Variant& variant : entry.variants) text += variant_text(plan, entry, variant);
  }
  return text;
}

}  // namespace gradplan::plan
