#include "driver/ranges.h"

#include <algorithm>
#include <random>

#include "ir/axes.h"
#include "ir/ops.h"
#include "ir/signature.h"

namespace gradplan::driver {
namespace {

constexpr size_t kInnerSamples = 4;
constexpr size_t kMostSamples = 48;
constexpr size_t kMostRanges = 6;

/// The largest sizes, then other corners, then points between. An axis of 1 is no sample, since it takes
/// shortcuts.
std::vector<ir::Ints> points_in(const std::vector<SizeRange>& ranges) {
  ir::Ints lows;
  ir::Ints highs;
  for (const SizeRange& range : ranges) {
    lows.push_back(std::max<int64_t>(2, range.least));
    highs.push_back(range.most);
  }
  std::vector<ir::Ints> points{highs, lows};
  for (size_t i = 0; i < ranges.size(); ++i) {
    points.emplace_back(lows)[i] = highs[i];
    points.emplace_back(highs)[i] = lows[i];
  }
  std::mt19937_64 random(ranges.size());
  for (size_t turn = 0; turn < kInnerSamples + ranges.size(); ++turn) {
    for (size_t i = 0; int64_t& size : points.emplace_back(lows)) {
      size += static_cast<int64_t>(random() % (highs[i] - size + 1));
      size = std::min(highs[i++], size + (size + static_cast<int64_t>(turn)) % 2);
    }
  }
  return points;
}

int64_t slot_named(const std::vector<plan::Slot>& slots, const std::string& name) {
  return std::ranges::find(slots, name, &plan::Slot::name) - slots.begin();
}

}  // namespace

RangedModule::RangedModule(ir::Module samples, const std::map<std::string, Sizes>& sizes,
                           const passes::Settings& settings)
    : module{.state = samples.state, .functions = {}} {
  for (auto& first : samples.functions) {
    if (!first) continue;
    const auto found = sizes.find(first->name);
    if (found == sizes.end()) {
      module.functions.push_back(std::move(first));
      continue;
    }
    ir::Module own{.state = samples.state, .functions = {}};
    for (auto& function : samples.functions) {
      if (function && function->name == found->first) own.functions.push_back(std::move(function));
    }
    std::vector<passes::VaryingSize> varying;
    for (const auto& [size, least] : found->second) varying.push_back(size);
    passes::PaddedFunction padded = passes::pad_axes(own, varying, settings);
    module.functions.push_back(std::move(padded.function));
    entries_[found->first] = {found->second, padded.ports};
  }
}

RangedModule RangedModule::sampled(const std::function<ir::Module(const ir::Ints&)>& build,
                                   const std::vector<SizeRange>& ranges, const passes::Settings& settings) {
  user_check(ranges.size() <= kMostRanges, "at most {} sizes may have a range", kMostRanges);
  ir::Ints least;
  for (const SizeRange& range : ranges) least.push_back(range.least);
  build(least);  // for its errors
  for (std::vector<ir::Ints> points = points_in(ranges);;) {
    Sizes sizes;
    for (size_t i = 0; i < ranges.size(); ++i) {
      sizes.push_back({{.name = ranges[i].name}, ranges[i].least});
      for (const ir::Ints& point : points) sizes[i].first.series.push_back(point[i]);
    }
    ir::Module samples = build(points[0]);
    const ir::Module smallest = build(points[1]);
    std::map<std::string, Sizes> entries;
    for (size_t i = 0; i < smallest.functions.size(); ++i) {
      user_check(!entries.contains(samples.functions[i]->name),
                 "a size with a range cannot go with a list of sizes");
      const bool varies = ir::input_types(*samples.functions[i]) != ir::input_types(*smallest.functions[i]);
      entries[samples.functions[i]->name] = varies ? sizes : Sizes();
    }
    std::erase_if(entries, [](const auto& entry) { return entry.second.empty(); });
    for (const ir::Ints& point : std::span(points).subspan(1)) {
      ir::Module sample = build(point);
      user_check(sample.state == samples.state, "a size with a range must not change the shape of any state");
      for (auto& function : sample.functions) {
        if (entries.contains(function->name)) samples.functions.push_back(std::move(function));
      }
    }
    try {
      return {std::move(samples), entries, settings};
    } catch (const passes::TooFewSamples& doubt) {
      if (points.size() == kMostSamples) throw;
      points.push_back(doubt.wanted);
    }
  }
}

void RangedModule::declare_ranges(plan::Plan& plan) const {
  for (plan::Entry& entry : plan.entries) {
    if (!entries_.contains(entry.name)) continue;
    const auto& [sizes, ports] = entries_.at(entry.name);
    plan::Variant& variant = entry.variants[0];
    for (const auto& [size, least] : sizes) {
      // A plan that needs no mask has dropped the size, but the runtime copies by it.
      const int64_t input = slot_named(variant.inputs, size.name);
      if (input == std::ssize(variant.inputs)) variant.inputs.push_back({size.name, {DType::i64, {}}, {}});
      std::erase(variant.sizes, plan::Size{size.name, size.series[0]});
      variant.ranges.push_back({input, least, size.series[0]});
    }
    for (const auto& [name, is_output, axis, length] : ports) {
      const std::vector<plan::Slot>& slots = is_output ? variant.outputs : variant.inputs;
      if (const int64_t slot = slot_named(slots, name); slot < std::ssize(slots))
        variant.varying_axes.push_back(
            {is_output ? plan::Space::output : plan::Space::input, slot, axis, length});
    }
  }
}

}  // namespace gradplan::driver
