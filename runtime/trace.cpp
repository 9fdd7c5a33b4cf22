#include "runtime/trace.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "plan/launches.h"
#include "support/module_name.h"

namespace gradplan::runtime {

std::string Trace::to_json(const plan::Plan& plan) const {
  using Json = nlohmann::json;
  using Microseconds = std::chrono::duration<double, std::micro>;
  const size_t dropped = recorded_ - std::min(recorded_, events_.size());
  std::string text = fmt::format(R"({{"otherData":{{"format":1,"dropped_launches":{}{}}},"traceEvents":[)",
                                 dropped, tuning_.empty() ? "" : ",\"tuning\":" + tuning_);
  for (size_t i = dropped; i < recorded_; ++i) {
    const Event& event = events_[i % events_.size()];
    const std::optional<int64_t> kernel = plan::kernel_of(*event.launch);
    Json entry{{"name", plan::name_of(plan, *event.launch)},
               {"ph", "X"},
               {"pid", 0},
               {"tid", event.launch->stream},
               {"ts", Microseconds(event.start - origin_).count()},
               {"dur", Microseconds(event.end - event.start).count()},
               {"args",
                {{"launch", event.index},
                 {"tiles", kernel ? plan.kernels[*kernel].tiles : 0},
                 {"flops", event.launch->flops},
                 {"bytes", plan::moved_bytes(*event.launch)},
                 {"source", with_module(to_string(event.launch->origin), event.launch->origin)}}}};
    if (const auto* call = std::get_if<plan::TunedCall>(&event.launch->action)) {
      entry["args"]["way"] = event.way;
      if (const char* library = call->library ? plan::library_name(*call->library) : nullptr)
        entry["args"][library] = event.way.starts_with(library);
    }
    text += (i == dropped ? "\n" : ",\n") + entry.dump(-1, ' ', false, Json::error_handler_t::replace);
  }
  return text + "\n]}\n";
}

}  // namespace gradplan::runtime
