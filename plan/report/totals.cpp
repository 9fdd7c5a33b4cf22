#include "plan/report/totals.h"

#include <algorithm>
#include <set>

#include "plan/collectives.h"
#include "plan/launches.h"

namespace gradplan::plan {

StepTotals::StepTotals(const Plan& plan, const Variant& variant) {
  const std::vector<long double> runs = runs_of_launches(variant);
  std::set<int64_t> used_streams;
  for (size_t index = 0; index < runs.size(); ++index) {
    const auto add = [&](int64_t& total, int64_t amount) {
      total = static_cast<int64_t>(std::min<long double>(total + runs[index] * amount, INT64_MAX));
    };
    const Launch& launch = variant.launches[index];
    used_streams.insert(launch.stream);
    add(launches, 1);
    add(flops, launch.flops);
    add(recomputed_flops, launch.recomputed_flops);
    add(moved_bytes, plan::moved_bytes(launch));
    add(waits, std::ssize(launch.waits));
    if (launch.copy() != nullptr) add(copied_bytes, launch.arguments[0].end);
    if (const Collective* collective = launch.collective()) {
      add(collectives, 1);
      add(sent_bytes, plan::sent_bytes(*collective, plan.replicas));
    }
  }
  streams = std::ssize(used_streams);
}

}  // namespace gradplan::plan
