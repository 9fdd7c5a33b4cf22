#include "runtime/pins.h"

#include "runtime/cuda/loaded_plan.h"

namespace gradplan::runtime {

void pin_ways(plan::Plan& plan, const Options& options) {
  user_check(plan.target == plan::Target::cuda, "only a plan for cuda has choices to pin");
  std::map<uint64_t, std::string> ways;
  for (const auto& [key, way] : plan.pins) ways[key] = way;
  {
    cuda::LoadedPlan loaded(plan, options, 0, nullptr);
    const cuda::Device::Scope scope(loaded.device());
    for (const plan::Entry& entry : plan.entries) {
      for (const plan::Variant& variant : entry.variants) loaded.tune(variant, {}, loaded.stream());
    }
    for (const auto& [key, way] : loaded.tuner().pins()) ways[key] = way;
  }
  plan.pins.clear();
  for (const auto& [key, way] : ways) plan.pins.push_back({key, way});
}

}  // namespace gradplan::runtime
