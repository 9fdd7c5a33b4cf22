#include "plan/ranges.h"

#include "support/error.h"

namespace gradplan::plan {

void check_sizes(const Variant& variant, std::span<const int64_t> sizes) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto& [input, least, most] = variant.ranges[i];
    user_check(least <= sizes[i] && sizes[i] <= most, "the size '{}' is {}, but the plan takes {} to {}",
               variant.inputs[input].name, sizes[i], least, most);
  }
}

bool resize(Shape& shape, const Variant& variant, Space space, int64_t slot, std::span<const int64_t> sizes) {
  bool varies = false;
  for (const VaryingAxis& each : variant.varying_axes) {
    if (each.space != space || each.slot != slot) continue;
    const Slot& bounds = (space == Space::input ? variant.inputs : variant.outputs)[slot];
    const int64_t length = each.length.evaluate(sizes);
    user_check(1 <= length && length <= bounds.type.shape[each.axis],
               "at these sizes, axis {} of '{}' would have the length {}", each.axis, bounds.name, length);
    shape[each.axis] = length;
    varies = true;
  }
  return varies;
}

Variant at_sizes(Variant variant, std::span<const int64_t> sizes) {
  check_sizes(variant, sizes);
  for (const Space space : {Space::input, Space::output}) {
    std::vector<Slot>& slots = space == Space::input ? variant.inputs : variant.outputs;
    for (int64_t index = 0; index < std::ssize(slots); ++index) {
      Shape shape = slots[index].type.shape;
      if (!resize(shape, variant, space, index, sizes)) continue;
      slots[index].strides = row_major_strides(shape);
      slots[index].type.shape = shape;
    }
  }
  return variant;
}

void validate_ranges(const Variant& variant) {
  const auto holds = [](const auto& list, int64_t index) { return 0 <= index && index < std::ssize(list); };
  for (const auto& [input, least, most] : variant.ranges) {
    user_check(holds(variant.inputs, input) && variant.inputs[input].type == TensorType{DType::i64, {}} &&
                   1 <= least && least <= most && most <= kMaxElements,
               "a size's range is malformed");
  }
  for (const auto& [space, slot, axis, length] : variant.varying_axes) {
    const std::vector<Slot>& slots = space == Space::input ? variant.inputs : variant.outputs;
    user_check((space == Space::input || space == Space::output) && holds(slots, slot) &&
                   holds(slots[slot].type.shape, axis) && !variant.ranges.empty() &&
                   length.is_well_formed(variant.ranges.size()),
               "an axis that varies is malformed");
  }
}

}  // namespace gradplan::plan
