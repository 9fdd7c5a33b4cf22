#include "tools/run/ranges.h"

#include <algorithm>
#include <ranges>

#include "plan/collectives.h"
#include "plan/ranges.h"

namespace gradplan::run {
namespace {

using Sizes = std::vector<int64_t>;

struct Found {
  int64_t size = 0;
  bool counts_examples = false;
};

/// From the first file with an axis that follows this size alone.
Found find_size(const plan::Variant& variant, const Sources& sources, size_t index, const Sizes& largest) {
  const auto& [input, least, most] = variant.ranges[index];
  if (sources[input]) {
    Found given;
    sources[input]->read(0, 1, DType::i64, reinterpret_cast<std::byte*>(&given.size));
    return given;
  }
  for (const auto& [space, slot, axis, length] : variant.varying_axes) {
    const auto follows_it_alone = [&](Formula::Kind kind, int64_t number) {
      return kind == Formula::Kind::number || std::cmp_equal(number, index);
    };
    if (space != plan::Space::input || !sources[slot] ||
        !length.fold<bool>(follows_it_alone, [](Formula::Kind, bool a, bool b) { return a && b; }))
      continue;
    const Shape& file = sources[slot]->shape;
    user_check(file.size() == variant.inputs[slot].type.shape.size() || (axis == 0 && !file.empty()),
               "the input '{}' has {} axes, but {} has the shape {}", variant.inputs[slot].name,
               variant.inputs[slot].type.rank(), sources[slot]->origin, to_string(file));
    Sizes sizes = largest;
    const auto is_too_small = [&](int64_t size) {
      sizes[index] = size;
      return length.evaluate(sizes) < file[axis];
    };
    const int64_t size =
        *std::ranges::partition_point(std::views::iota(int64_t{0}, kMaxElements), is_too_small);
    return {size, axis == 0 && length == Formula::size(static_cast<int64_t>(index))};
  }
  const auto is_given = [](const auto& source) { return source.has_value(); };
  user_check(std::ranges::none_of(sources, is_given), "no input tells the size '{0}': add --set {0}=VALUE",
             variant.inputs[input].name);
  return {most};
}

plan::Variant variant_at(const plan::Variant& ranged, const Sizes& sizes) {
  plan::Variant variant = plan::at_sizes(ranged, sizes);
  variant.sizes.clear();
  for (size_t i = 0; i < sizes.size(); ++i)
    variant.sizes.push_back({ranged.inputs[ranged.ranges[i].input].name, sizes[i]});
  return variant;
}

}  // namespace

bool is_size(const plan::Variant& variant, int64_t input) {
  return std::ranges::count(variant.ranges, input, &plan::SizeRange::input) > 0;
}

plan::Entry fit_to_files(const plan::Entry& entry, const Sources& sources, int64_t ranks) {
  const plan::Variant& ranged = entry.variants[0];
  if (ranged.ranges.empty()) return entry;
  Sizes largest;
  for (const plan::SizeRange& range : ranged.ranges) largest.push_back(range.most);
  Sizes sizes;
  std::optional<size_t> batch;
  for (size_t i = 0; i < largest.size(); ++i) {
    const Found found = find_size(ranged, sources, i, largest);
    sizes.push_back(found.size);
    if (!batch && found.counts_examples && found.size > largest[i]) batch = i;
  }
  if (!batch) return {entry.name, {variant_at(ranged, sizes)}};
  const int64_t in_lockstep = plan::has_collectives(ranged) ? ranks : 1;
  const int64_t rows = std::exchange(sizes[*batch], largest[*batch]);
  plan::Entry fitted{entry.name, {variant_at(ranged, sizes)}};
  sizes[*batch] = rows % (largest[*batch] * in_lockstep) / in_lockstep;
  if (sizes[*batch] >= ranged.ranges[*batch].least) fitted.variants.push_back(variant_at(ranged, sizes));
  return fitted;
}

}  // namespace gradplan::run
