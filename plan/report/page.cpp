#include <nlohmann/json.hpp>

#include "page_parts.h"
#include "plan/launches.h"
#include "plan/memory_use.h"
#include "plan/peak.h"
#include "plan/report/by_line.h"
#include "plan/report/report.h"
#include "plan/savings.h"
#include "support/module_name.h"

namespace gradplan::plan {
namespace {

using Json = nlohmann::json;

std::string_view node_or_module(const Location& origin) {
  return module_of(origin).empty() ? std::string_view(origin.node) : module_of(origin);
}

Json buffer_json(const Buffer& buffer) {
  return {{"name", buffer.name},
          {"type", to_string(buffer.type)},
          {"inArena", buffer.space == Space::arena},
          {"offset", buffer.offset},
          {"bytes", buffer.bytes},
          {"first", buffer.first},
          {"last", buffer.last},
          {"source", source_line(buffer.origin)},
          {"node", node_or_module(buffer.origin)}};
}

Json launch_json(const Plan& plan, const Launch& launch, long double runs) {
  Json reads = Json::array();
  Json writes = Json::array();
  for (const Argument& argument : launch.arguments) {
    if (argument.access != Access::write) reads.push_back(argument.buffer);
    if (argument.access != Access::read) writes.push_back(argument.buffer);
  }
  return {{"kernel", name_of(plan, launch)},
          {"stream", launch.stream},
          {"waits", launch.waits},
          {"runs", static_cast<double>(runs)},
          {"flops", launch.flops},
          {"recomputed", launch.recomputed_flops},
          {"reads", reads},
          {"writes", writes},
          {"source", source_line(launch.origin)},
          {"node", node_or_module(launch.origin)}};
}

Json variant_json(const Plan& plan, const Entry& entry, const Variant& variant) {
  Json result{{"title", title_of(entry, variant)}, {"liveBytes", variant.live_bytes},
              {"peak", peak_of(variant).launch},   {"buffers", Json::array()},
              {"launches", Json::array()},         {"loops", Json::array()}};
  for (const Buffer& buffer : variant.buffers) result["buffers"].push_back(buffer_json(buffer));
  const std::vector<long double> runs = runs_of_launches(variant);
  for (size_t index = 0; index < runs.size(); ++index)
    result["launches"].push_back(launch_json(plan, variant.launches[index], runs[index]));
  for (const Loop& loop : variant.loops)
    result["loops"].push_back({{"first", loop.first}, {"end", loop.end}, {"trips", loop.trips}});
  return result;
}

/// JSON in which nothing can end the script element that holds it.
std::string embedded(const Json& data) {
  std::string text;
  for (const char letter : data.dump(-1, ' ', false, Json::error_handler_t::replace)) {
    if (letter == '<') {
      text += "\\u003c";
    } else {
      text += letter;
    }
  }
  return text;
}

}  // namespace

std::string report_html(const Plan& plan, const std::string& title) {
  Json data{{"title", title},
            {"arch", plan.arch},
            {"arenaBytes", plan.arena_bytes},
            {"savings", describe_savings(plan)}};
  for (const auto& [name, bytes] : memory_use(plan).parts())
    data["parts"].push_back({{"name", name}, {"bytes", bytes}});
  for (const Entry& entry : plan.entries) {
    for (const Variant& variant : entry.variants)
      data["variants"].push_back(variant_json(plan, entry, variant));
  }
  return fmt::format(
      "{}<style>\n{}</style>\n<script type=\"application/json\" "
      "id=\"plan\">{}</script>\n<script>\n{}</script>\n",
      kPageMarkup, kPageStyle, embedded(data), kPageScript);
}

}  // namespace gradplan::plan
