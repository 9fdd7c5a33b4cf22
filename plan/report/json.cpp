#include <array>
#include <nlohmann/json.hpp>

#include "plan/collectives.h"
#include "plan/launches.h"
#include "plan/memory_use.h"
#include "plan/pauses.h"
#include "plan/peak.h"
#include "plan/plan_file.h"
#include "plan/report/by_line.h"
#include "plan/report/report.h"
#include "plan/report/totals.h"
#include "support/module_name.h"

namespace gradplan::plan {
namespace {

using Json = nlohmann::ordered_json;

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

Json pauses_json(const Variant& variant) {
  Json list = Json::array();
  for (int64_t stretch = 0; stretch < last_stretch(variant); ++stretch) {
    list.push_back({{"name", variant.pauses[stretch].name},
                    {"communicates", communicates(variant, {stretch, stretch})}});
  }
  return list;
}

Json exchanges_json(const Variant& variant) {
  const std::vector<long double> runs = runs_of_launches(variant);
  Json list = Json::array();
  int64_t stretch = 0;
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    const Collective* collective = variant.launches[index].collective();
    if (collective == nullptr) continue;
    while (first_launch(variant, stretch + 1) <= index) ++stretch;
    Json results = Json::array();
    for (const Argument& argument : variant.launches[index].arguments) {
      const Buffer& buffer = variant.buffers[argument.buffer];
      if (argument.access != Access::read) results.push_back(tensor_json(buffer.name, buffer.type));
    }
    list.push_back(
        {{"stretch", stretch},
         {"kind", to_string(collective->kind)},
         {"combiner", std::array{"sum", "max", "min"}.at(static_cast<size_t>(collective->combiner))},
         {"root", collective->root},
         {"runs", static_cast<double>(runs[index])},
         {"results", results}});
  }
  return list;
}

Json launches_json(const Plan& plan, const Variant& variant) {
  const std::vector<long double> runs = runs_of_launches(variant);
  Json list = Json::array();
  for (const Launch& launch : variant.launches) {
    const auto* call = std::get_if<TunedCall>(&launch.action);
    const LibraryRoute* library = call != nullptr && call->library ? &*call->library : nullptr;
    const std::optional<int64_t> kernel = kernel_of(launch);
    list.push_back({{"name", name_of(plan, launch)},
                    {"kind", library != nullptr && library->is_preferred ? "library"
                             : kernel                                    ? "kernel"
                             : launch.copy() != nullptr                  ? "copy"
                                                                         : "collective"},
                    {"tiles", kernel ? plan.kernels[*kernel].tiles : 0},
                    {"runs", static_cast<int64_t>(std::min<long double>(runs[list.size()], INT64_MAX))},
                    {"module", module_of(launch.origin)},
                    {"flops", launch.flops},
                    {"moved_bytes", moved_bytes(launch)},
                    {"tilings", call != nullptr ? call->kernels.size() : 1},
                    {"library", library != nullptr ? Json(library_name(*library)) : Json()},
                    {"passed_bytes", passed_bytes(launch)}});
  }
  return list;
}

Json variant_json(const Plan& plan, const Variant& variant) {
  const StepTotals totals(plan, variant);
  Json sizes = Json::object();
  for (const Size& size : variant.sizes) sizes[size.name] = size.value;
  Json ranges = Json::object();
  for (const auto& [input, least, most] : variant.ranges) ranges[variant.inputs[input].name] = {least, most};
  return {{"sizes", sizes},
          {"ranges", ranges},
          {"inputs", slots_json(variant.inputs)},
          {"outputs", slots_json(variant.outputs)},
          {"pauses", pauses_json(variant)},
          {"live_bytes", variant.live_bytes},
          {"flops", totals.flops},
          {"recomputed_flops", totals.recomputed_flops},
          {"moved_bytes", totals.moved_bytes},
          {"kernels", totals.launches},
          {"streams", totals.streams},
          {"waits", totals.waits},
          {"collectives", totals.collectives},
          {"exchanges", exchanges_json(variant)},
          {"sent_bytes", totals.sent_bytes},
          {"copied_bytes", totals.copied_bytes},
          {"estimated_shares",
           {{"recomputing", variant.estimate.recomputing},
            {"exchanging", variant.estimate.exchanging},
            {"copying", variant.estimate.copying}}},
          {"peak_launch", peak_of(variant).launch},
          {"peak_by_line", shares_json(peak_by_line(variant), "bytes", "buffers")},
          {"recomputed_by_line", shares_json(recomputation_by_line(variant), "flops", "launches")}};
}

Json entry_json(const Plan& plan, const Entry& entry) {
  Json result = variant_json(plan, entry.variants[0]);
  result["trains"] = trains(plan, entry);
  result["launches"] = launches_json(plan, entry.variants[0]);
  result["buffers"] = Json::array();
  for (const Buffer& buffer : entry.variants[0].buffers) {
    if (buffer.space != Space::arena) continue;
    result["buffers"].push_back({{"name", buffer.name},
                                 {"offset", buffer.offset},
                                 {"bytes", buffer.bytes},
                                 {"first", buffer.first},
                                 {"last", buffer.last},
                                 {"source", source_line(buffer.origin)},
                                 {"module", module_of(buffer.origin)}});
  }
  for (const Variant& variant : entry.variants) result["variants"].push_back(variant_json(plan, variant));
  return result;
}

}  // namespace

std::string report_json(const Plan& plan) {
  const MemoryUse use = memory_use(plan);
  Json report{{"format", kFormatVersion},
              {"target", target_name(plan.target)},
              {"arch", plan.arch},
              {"cpu_features", plan.cpu_features},
              {"max_threads", plan.max_threads},
              {"replicas", plan.replicas},
              {"peak_bytes", use.total()},
              {"host_bytes", host_bytes(plan)},
              {"state_bytes", use.state},
              {"input_output_bytes", use.inputs_and_outputs},
              {"constant_bytes", use.constants},
              {"arena_bytes", use.arena},
              {"workspace_bytes", use.workspaces},
              {"code_bytes", plan.code.size()},
              {"cubin_bytes", plan.cubin.size()},
              {"hyperparameters", Json::object()},
              {"state", Json::array()}};
  for (const StateSlot& slot : plan.state) {
    const StateVariable& variable = slot.variable;
    if (variable.role == StateRole::hyperparameter)
      report["hyperparameters"][variable.name] = variable.initializer.a;
    Json& listed = report["state"].emplace_back(tensor_json(variable.name, variable.whole_type()));
    listed["role"] = to_string(variable.role);
    if (variable.is_sharded()) listed["shard"] = variable.type.elements();
    if (variable.is_on_host) listed["on_host"] = true;
  }
  for (const Entry& entry : plan.entries) report["entries"][entry.name] = entry_json(plan, entry);
  return report.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace gradplan::plan
