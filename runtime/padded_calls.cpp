#include "runtime/padded_calls.h"

#include <algorithm>
#include <cstring>

#include "plan/ranges.h"
#include "support/strides.h"

namespace gradplan::runtime {

using plan::Space;

PaddedCalls::PaddedCalls(const plan::Variant& variant)
    : variant_(variant),
      sizes_(variant.ranges.size()),
      started_sizes_(sizes_),
      inputs_(variant.inputs.size()),
      outputs_(variant.outputs.size()) {
  for (const plan::VaryingAxis& axis : variant.varying_axes) {
    const auto is_its = [&](const Stage& stage) {
      return stage.space == axis.space && stage.slot == axis.slot;
    };
    if (std::ranges::any_of(stages_, is_its)) continue;
    const auto& [name, type, strides] =
        (axis.space == Space::input ? variant.inputs : variant.outputs)[axis.slot];
    stages_.push_back({axis.space, axis.slot, Pages(spanned_bytes(type, strides)), type.shape, strides});
  }
}

const plan::Slot& PaddedCalls::resize(Stage& stage, std::span<const int64_t> sizes) const {
  plan::resize(stage.shape, variant_, stage.space, stage.slot, sizes);
  int64_t stride = 1;
  for (size_t axis = stage.shape.size(); axis-- > 0; stride *= stage.shape[axis])
    stage.strides[axis] = stride;
  return (stage.space == Space::input ? variant_.inputs : variant_.outputs)[stage.slot];
}

std::span<const void* const> PaddedCalls::pad(std::span<const void* const> inputs) {
  for (size_t i = 0; i < sizes_.size(); ++i)
    std::memcpy(&sizes_[i], inputs[variant_.ranges[i].input], sizeof(int64_t));
  plan::check_sizes(variant_, sizes_);
  std::ranges::copy(inputs, inputs_.begin());
  for (Stage& stage : stages_) {
    const plan::Slot& slot = resize(stage, sizes_);  // an output too, so that no call fails after it has run
    if (stage.space != Space::input) continue;
    copy_strided(stage.shape, byte_size(slot.type.dtype), static_cast<const std::byte*>(inputs[stage.slot]),
                 stage.strides, stage.padded.data(), slot.strides);
    inputs_[stage.slot] = stage.padded.data();
  }
  return inputs_;
}

std::span<void* const> PaddedCalls::redirect(std::span<void* const> outputs) {
  std::ranges::copy(outputs, outputs_.begin());
  for (Stage& stage : stages_) {
    if (stage.space == Space::output) outputs_[stage.slot] = stage.padded.data();
  }
  return outputs_;
}

void PaddedCalls::crop(std::span<void* const> outputs) {
  for (Stage& stage : stages_) {
    if (stage.space != Space::output) continue;
    const plan::Slot& slot = resize(stage, started_sizes_);
    copy_strided(stage.shape, byte_size(slot.type.dtype), stage.padded.data(), slot.strides,
                 static_cast<std::byte*>(outputs[stage.slot]), stage.strides);
  }
}

}  // namespace gradplan::runtime
