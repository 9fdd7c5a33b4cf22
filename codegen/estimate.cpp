#include "codegen/estimate.h"

#include <algorithm>

#include "passes/cost.h"
#include "plan/collectives.h"
#include "plan/launches.h"

namespace gradplan::codegen {
namespace {

/// Of one run, with nothing beside it.
double launch_time(const plan::Launch& launch, int64_t replicas, const passes::TargetTraits& traits) {
  if (launch.collective() != nullptr)
    return passes::exchange_time(static_cast<double>(plan::sent_bytes(*launch.collective(), replicas)),
                                 traits);
  if (launch.copy() != nullptr)
    return passes::copy_time(static_cast<double>(launch.arguments[0].end), traits);
  double time = traits.launch_time + static_cast<double>(launch.flops);
  for (const plan::Argument& argument : launch.arguments)
    time += passes::move_time(static_cast<double>(argument.end - argument.begin), traits);
  return time;
}

}  // namespace

StepTime::StepTime(const plan::Variant& variant, int64_t replicas, const passes::TargetTraits& traits) {
  // Nested loops can make a count of runs too large to add up.
  constexpr long double kMaxRuns = 1e12;
  const std::vector<long double> runs = plan::runs_of_launches(variant);
  double computing = 0;
  plan::Estimate times;
  for (size_t index = 0; index < runs.size(); ++index) {
    const plan::Launch& launch = variant.launches[index];
    const double time =
        launch_time(launch, replicas, traits) * static_cast<double>(std::min(runs[index], kMaxRuns));
    if (launch.collective() != nullptr) {
      times.exchanging += time;
    } else if (launch.copy() != nullptr) {
      times.copying += time * passes::kOneWayShare;
    } else {
      computing += time;
    }
    if (launch.recomputed_flops > 0)
      times.recomputing +=
          time * (static_cast<double>(launch.recomputed_flops) / static_cast<double>(launch.flops));
  }
  const double moving = times.exchanging + times.copying;
  total = passes::overlapped_time(computing, moving, traits.exposed_share);
  if (total <= 0) return;
  const double exposed = std::max(total - computing, 0.0) / total;
  const auto part_of_exposed = [&](double time) { return time > 0 ? exposed * (time / moving) : 0; };
  shares = {std::min(times.recomputing / total, 1.0), part_of_exposed(times.exchanging),
            part_of_exposed(times.copying)};
}

}  // namespace gradplan::codegen
