#include "tools/run/batching.h"

#include <algorithm>

#include "plan/collectives.h"
#include "support/units.h"

namespace gradplan::run {
namespace {

Shape row_shape(const Shape& shape) {
  Shape row(shape.begin() + 1, shape.end());
  std::erase(row, 1);
  return row;
}

bool same_rows(const Shape& file, const Shape& slot) {
  if (file.empty() || slot.empty()) return element_count(file) == 1 && element_count(slot) == 1;
  return row_shape(file) == row_shape(slot);
}

bool same_shape(const Shape& file, const Shape& slot) {
  return same_rows(file, slot) && element_count(file) == element_count(slot);
}

/// The first given input for which `fits(file's shape, slot's shape)` fails.
template <class Fits>
std::optional<size_t> first_misfit(const plan::Variant& variant, const Sources& sources, Fits fits) {
  for (size_t index = 0; index < sources.size(); ++index) {
    if (sources[index] && !fits(sources[index]->shape, variant.inputs[index].type.shape)) return index;
  }
  return std::nullopt;
}

[[noreturn]] void refuse_shape(const plan::Slot& slot, const io::StoredTensor& source) {
  user_error("the input '{}' is {}, but {} has the shape {}", slot.name, to_string(slot.type), source.origin,
             to_string(source.shape));
}

Batching one_batch(const plan::Entry& entry, size_t variant) {
  const std::vector<plan::Slot>& slots = entry.variants[variant].inputs;
  const auto leader =
      std::ranges::find_if(slots, [](const plan::Slot& slot) { return slot.type.rank() > 0; });
  const int64_t rows = leader == slots.end() ? 1 : leader->type.shape[0];
  return {rows, rows, {{rows, variant}}, std::vector<bool>(slots.size())};
}

/// Whether an input's first axis is the batch: it has the size of the leader's in every variant.
bool follows(const plan::Entry& entry, size_t input, size_t leader) {
  return std::ranges::all_of(entry.variants, [&](const plan::Variant& variant) {
    const Shape& shape = variant.inputs[input].type.shape;
    const Shape& leading = variant.inputs[leader].type.shape;
    return !shape.empty() && !leading.empty() && shape[0] == leading[0];
  });
}

/// `main` fits the files on all but the first axis, and `leader` is an input that differs there.
Batching data_set(const plan::Entry& entry, const Sources& sources, const plan::Variant& main,
                  size_t leader) {
  const io::StoredTensor& leading = *sources[leader];
  Batching batching{
      leading.shape[0], main.inputs[leader].type.shape[0], {}, std::vector<bool>(sources.size())};
  user_check(batching.rows > 0, "{} holds no examples", leading.origin);
  for (size_t index = 0; index < sources.size(); ++index) {
    if (!sources[index] || sources[index]->shape.empty()) continue;
    const io::StoredTensor& source = *sources[index];
    batching.per_example[index] = follows(entry, index, leader);
    if (batching.per_example[index]) {
      user_check(source.shape[0] == batching.rows, "the input '{}' has {} in {}, but '{}' has {} in {}",
                 main.inputs[leader].name, counted(batching.rows, "example"), leading.origin,
                 main.inputs[index].name, source.shape[0], source.origin);
    } else if (!same_shape(source.shape, main.inputs[index].type.shape)) {
      refuse_shape(main.inputs[index], source);
    }
  }
  for (size_t number = 0; number < entry.variants.size(); ++number) {
    const std::vector<plan::Slot>& slots = entry.variants[number].inputs;
    bool serves = true;
    for (size_t index = 0; index < sources.size(); ++index) {
      const auto fits = batching.per_example[index] ? same_rows : same_shape;
      serves = serves && (!sources[index] || fits(sources[index]->shape, slots[index].type.shape));
    }
    if (serves) batching.variants.emplace(slots[leader].type.shape[0], number);
  }
  return batching;
}

Batching for_one_rank(const plan::Entry& entry, const Sources& sources) {
  for (size_t number = 0; number < entry.variants.size(); ++number) {
    if (!first_misfit(entry.variants[number], sources, same_shape)) return one_batch(entry, number);
  }
  for (const plan::Variant& variant : entry.variants) {
    if (first_misfit(variant, sources, same_rows)) continue;
    const size_t leader = *first_misfit(variant, sources, same_shape);
    if (!follows(entry, leader, leader)) refuse_shape(variant.inputs[leader], *sources[leader]);
    return data_set(entry, sources, variant, leader);
  }
  const size_t misfit = *first_misfit(entry.variants[0], sources, same_rows);
  refuse_shape(entry.variants[0].inputs[misfit], *sources[misfit]);
}

}  // namespace

Batching plan_batches(const plan::Entry& entry, const Sources& sources, int64_t ranks) {
  Batching batching = for_one_rank(entry, sources);
  batching.ranks = ranks;
  if (std::ranges::any_of(entry.variants, plan::has_collectives)) batching.in_lockstep = ranks;
  return batching;
}

std::string way_to_serve_leftover(const plan::Entry& entry, const Batching& batching) {
  if (batching.leftover_rows() % batching.in_lockstep != 0)
    return fmt::format("give a number of examples that {} ranks can share evenly", batching.ranks);
  if (!entry.variants[0].ranges.empty())
    return fmt::format("compile with a range that starts at {}",
                       batching.leftover_rows() / batching.in_lockstep);
  std::optional<std::string> name;
  for (const plan::Size& size : entry.variants[batching.variants.at(batching.batch)].sizes) {
    const bool is_batch = std::ranges::all_of(batching.variants, [&](const auto& served) {
      return std::ranges::count(entry.variants[served.second].sizes, plan::Size{size.name, served.first}) > 0;
    });
    if (is_batch && (!name || size.name == "batch")) name = size.name;
  }
  std::string option = fmt::format("compile with --size {}={}", name.value_or("batch"), batching.batch);
  for (const auto& [rows, variant] : batching.variants) {
    if (rows != batching.batch) option += fmt::format(",{}", rows);
  }
  return option + fmt::format(",{}", batching.leftover_rows() / batching.in_lockstep);
}

}  // namespace gradplan::run
