// An instance on a GPU: it owns the state, and its inputs and outputs are on the host.

#include "runtime/executor.h"

#include <algorithm>
#include <cstring>

#include "plan/memory_use.h"
#include "runtime/cuda/extent.h"
#include "runtime/cuda/loaded_plan.h"
#include "runtime/replicas/replicas.h"

namespace gradplan::runtime {
namespace {

using cuda::Device;
using cuda::Extent;

/// A variant's slots in the block that all variants share: the inputs, and then the outputs.
struct Slots {
  explicit Slots(const plan::Variant& variant) {
    for (const plan::Slot& slot : variant.inputs)
      inputs.push_back(cuda::append(end, slot.type, slot.strides));
    inputs_end = end;
    for (const plan::Slot& slot : variant.outputs)
      outputs.push_back(cuda::append(end, slot.type, slot.strides));
  }

  std::vector<Extent> inputs;
  std::vector<Extent> outputs;
  int64_t inputs_end = 0;
  int64_t end = 0;
};

int64_t bytes_of(const plan::StateSlot& slot) { return spanned_bytes(slot.variable.type, slot.strides); }

int64_t unbound_bytes(const plan::Plan& plan, const Options& options) {
  int64_t bytes = plan::peak_bytes(plan) - std::ssize(plan.constants);
  if (options.bound_arena != nullptr) bytes -= plan.arena_bytes;
  for (const plan::StateSlot& slot : plan.state) {
    if (!options.bound_state.contains(slot.variable.name)) continue;
    user_check(!slot.variable.is_on_host,
               "the plan keeps '{}' in host memory of its own, so it cannot be bound", slot.variable.name);
    bytes -= bytes_of(slot);
  }
  return bytes;
}

/// A batch is uploaded to a staging buffer on a stream of its own, so that it can arrive while the slots are
/// in use.
class CudaExecutor final : public Executor, public Phases {
 public:
  CudaExecutor(const plan::Plan& plan, const Options& options, Trace& trace)
      : plan_(plan),
        loaded_(plan, options, unbound_bytes(plan, options), &trace),
        device_(loaded_.device()),
        state_(bound_state_addresses(plan, options)) {
    const Device::Scope scope(device_);
    for (size_t slot = 0; slot < state_.size(); ++slot) {
      if (state_[slot] != nullptr) continue;
      const int64_t bytes = bytes_of(plan.state[slot]);
      state_[slot] = is_on_host(slot) ? device_.allocate_pinned(bytes) : device_.allocate(bytes);
    }
    allocate_slots();
    auto* arena = static_cast<std::byte*>(options.bound_arena);
    if (arena == nullptr) arena = device_.allocate(plan.arena_bytes);
    for (const auto& [variant, slots] : slots_)
      loaded_.bind(*variant, {arena, state_, addresses_of(slots.inputs), addresses_of(slots.outputs)});

    upload_stream_ = device_.create_stream();
    for (CUevent* event : {&uploaded_, &unstaged_, &done_}) {
      *event = device_.create_event();
      device_.record(*event, loaded_.stream());
    }
  }

  // A step that was started may wait for a rank that is gone.
  ~CudaExecutor() override {
    const Device::Scope scope(device_);
    loaded_.drain(done_);
  }

  void read_state(size_t slot, size_t offset, std::span<std::byte> bytes) override {
    const Device::Scope scope(device_);
    if (is_on_host(slot)) {
      loaded_.wait(done_);
      std::copy_n(state_[slot] + offset, bytes.size(), bytes.begin());
      return;
    }
    device_.copy_to_host(bytes.data(), state_[slot] + offset, std::ssize(bytes), loaded_.stream());
    device_.synchronize(loaded_.stream());
  }

  void write_state(size_t slot, size_t offset, std::span<const std::byte> bytes) override {
    const Device::Scope scope(device_);
    if (is_on_host(slot)) {
      loaded_.wait(done_);
      std::ranges::copy(bytes, state_[slot] + offset);
      return;
    }
    device_.copy_to_device(state_[slot] + offset, bytes.data(), std::ssize(bytes), loaded_.stream());
    device_.synchronize(loaded_.stream());
  }

  plan::Status run(size_t entry, size_t variant, std::span<const void* const> inputs,
                   std::span<void* const> outputs) override {
    send(entry, variant, inputs);
    start();
    return collect(outputs);
  }

  Phases& phases() override { return *this; }

  void send(size_t entry, size_t variant, std::span<const void* const> inputs) override {
    const Device::Scope scope(device_);
    sent_ = &plan_.entries[entry].variants[variant];
    const Slots& slots = slots_.at(sent_);
    device_.synchronize(uploaded_);
    for (size_t slot = 0; slot < inputs.size(); ++slot)
      std::memcpy(pinned_inputs_ + slots.inputs[slot].offset, inputs[slot], slots.inputs[slot].bytes);
    device_.wait(upload_stream_, unstaged_);
    device_.copy_to_device(staging_, pinned_inputs_, slots.inputs_end, upload_stream_);
    device_.record(uploaded_, upload_stream_);
  }

  void start() override {
    internal_check(sent_ != nullptr && running_ == nullptr, "a step needs inputs, and the last one finished");
    const Device::Scope scope(device_);
    const Slots& slots = slots_.at(sent_);
    CUstream stream = loaded_.stream();
    device_.wait(stream, uploaded_);
    device_.copy_on_device(block_, staging_, slots.inputs_end, stream);
    device_.record(unstaged_, stream);
    loaded_.queue(*sent_, stream);
    device_.copy_to_host(pinned_outputs_, block_ + slots.inputs_end, slots.end - slots.inputs_end, stream);
    device_.record(done_, stream);
    running_ = sent_;
  }

  void finish(std::span<void* const> outputs) override {
    const plan::Variant* variant = running_;
    internal_check(variant != nullptr && outputs.size() == variant->outputs.size(),
                   "a step must have started, and needs one pointer for each output");
    if (const plan::Status status = collect(outputs); status.check != 0)
      report_failure(plan_, *variant, status);
  }

 private:
  bool is_on_host(size_t slot) const { return plan_.state[slot].variable.is_on_host; }

  void allocate_slots() {
    int64_t input_bytes = 0;
    int64_t output_bytes = 0;
    int64_t block_bytes = 0;
    for (const plan::Entry& entry : plan_.entries) {
      for (const plan::Variant& variant : entry.variants) {
        const Slots& slots = slots_.emplace(&variant, variant).first->second;
        input_bytes = std::max(input_bytes, slots.inputs_end);
        output_bytes = std::max(output_bytes, slots.end - slots.inputs_end);
        block_bytes = std::max(block_bytes, slots.end);
      }
    }
    block_ = device_.allocate(block_bytes);
    staging_ = device_.allocate(input_bytes);
    pinned_inputs_ = device_.allocate_pinned(input_bytes);
    pinned_outputs_ = device_.allocate_pinned(output_bytes);
  }

  std::vector<void*> addresses_of(const std::vector<Extent>& extents) const {
    std::vector<void*> addresses;
    addresses.reserve(extents.size());
    for (const Extent& extent : extents) addresses.push_back(block_ + extent.offset);
    return addresses;
  }

  plan::Status collect(std::span<void* const> outputs) {
    const Device::Scope scope(device_);
    const plan::Variant& variant = *std::exchange(running_, nullptr);
    loaded_.wait(done_);
    const plan::Status status = loaded_.wait_for_commit(variant);
    const Slots& slots = slots_.at(&variant);
    for (size_t slot = 0; slot < outputs.size() && status.check == 0; ++slot) {
      const auto [offset, bytes] = slots.outputs[slot];
      std::memcpy(outputs[slot], pinned_outputs_ + offset - slots.inputs_end, bytes);
    }
    return status;
  }

  const plan::Plan& plan_;
  cuda::LoadedPlan loaded_;
  Device& device_;
  std::vector<std::byte*> state_;
  std::map<const plan::Variant*, Slots> slots_;
  std::byte* block_ = nullptr;
  std::byte* staging_ = nullptr;
  std::byte* pinned_inputs_ = nullptr;
  std::byte* pinned_outputs_ = nullptr;
  CUstream upload_stream_ = nullptr;
  CUevent uploaded_ = nullptr;  ///< The latest batch is in the staging buffer.
  CUevent unstaged_ = nullptr;  ///< It has been copied from there to its slots.
  CUevent done_ = nullptr;
  const plan::Variant* sent_ = nullptr;
  const plan::Variant* running_ = nullptr;
};

}  // namespace

std::unique_ptr<Executor> make_cuda_executor(const plan::Plan& plan, const Options& options, Trace& trace) {
  return std::make_unique<CudaExecutor>(plan, options, trace);
}

}  // namespace gradplan::runtime
