#include "runtime/arguments.h"

#include <algorithm>

namespace gradplan::runtime {

int64_t count_statuses(const plan::Plan& plan) {
  int64_t pauses = 0;
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants) pauses = std::max(pauses, std::ssize(variant.pauses));
  }
  return pauses + 1;
}

ArgumentTable::ArgumentTable(const plan::Variant& variant, const Addresses& addresses) {
  for (const plan::Launch& launch : variant.launches) {
    for (const plan::Argument& argument : launch.arguments) {
      const plan::Buffer& buffer = variant.buffers[argument.buffer];
      const SlotUse use{addresses_.size(), static_cast<size_t>(buffer.slot)};
      void*& address = addresses_.emplace_back();
      switch (buffer.space) {
        case plan::Space::state: address = addresses.state[use.slot]; break;
        case plan::Space::input: input_uses_.push_back(use); break;
        case plan::Space::output: output_uses_.push_back(use); break;
        case plan::Space::constant: address = addresses.constants + buffer.offset; break;
        case plan::Space::arena: address = addresses.arena + buffer.offset; break;
        case plan::Space::host: address = addresses.host_arena + buffer.offset; break;
        case plan::Space::status: address = addresses.statuses + buffer.slot * kStatusStride; break;
      }
    }
    starts_.push_back(addresses_.size());
  }
}

void ArgumentTable::bind(std::span<const void* const> inputs, std::span<void* const> outputs) {
  // Kernels take one kind of pointer. Validation has shown that none of them writes an input.
  for (const SlotUse& use : input_uses_) addresses_[use.argument] = const_cast<void*>(inputs[use.slot]);
  for (const SlotUse& use : output_uses_) addresses_[use.argument] = outputs[use.slot];
}

}  // namespace gradplan::runtime
