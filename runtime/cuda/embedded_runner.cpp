#include "runtime/embedded_runner.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "plan/launches.h"
#include "runtime/cuda/extent.h"
#include "runtime/cuda/loaded_plan.h"
#include "runtime/replicas/replicas.h"

namespace gradplan::runtime {
namespace {

using cuda::Device;

/// How a tensor gets to its slot and back. Slots lie in this order, so that all that comes from the host
/// takes one copy, and so does all that goes back.
enum class Route : uint8_t { from_host, both_ways, to_host, from_device, to_device, in_place };

struct Slot {
  size_t tensor = 0;
  Route route = Route::in_place;
  cuda::Extent extent;
};

/// The slots of all but the state that is used in place.
struct Layout {
  Layout(const plan::Plan& plan, const plan::Variant& variant, std::span<const Placement> placements) {
    const size_t inputs_end = plan.state.size() + variant.inputs.size();
    internal_check(placements.size() == inputs_end + variant.outputs.size(), "each tensor needs a placement");
    const std::vector<bool> is_written = plan::written_state(plan, variant);
    std::vector<std::pair<Route, plan::Slot>> tensors;
    const auto is_on_device = [&] { return placements[tensors.size()] == Placement::device; };
    for (const plan::StateSlot& state : plan.state) {
      const bool returns = placements[tensors.size()] == Placement::host && is_written[tensors.size()];
      tensors.emplace_back(is_on_device() ? Route::in_place : (returns ? Route::both_ways : Route::from_host),
                           plan::Slot{{}, state.variable.type, state.strides});
    }
    for (const plan::Slot& input : variant.inputs)
      tensors.emplace_back(is_on_device() ? Route::from_device : Route::from_host, input);
    for (const plan::Slot& output : variant.outputs)
      tensors.emplace_back(is_on_device() ? Route::to_device : Route::to_host, output);

    const auto add = [&](Route route) {
      for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
        const auto& [its_route, slot] = tensors[tensor];
        if (its_route == route) slots.push_back({tensor, route, cuda::append(end, slot.type, slot.strides)});
      }
      return end;
    };
    download_begin = add(Route::from_host);
    upload_end = add(Route::both_ways);
    download_end = add(Route::to_host);
    add(Route::from_device);
    add(Route::to_device);
  }

  std::vector<Slot> slots;
  int64_t upload_end = 0;
  int64_t download_begin = 0;
  int64_t download_end = 0;
  int64_t end = 0;
};

class CudaRunner final : public EmbeddedRunner {
 public:
  CudaRunner(const plan::Plan& plan, const Options& options, std::span<const Placement> placements)
      : plan_(plan),
        variant_(plan.entries[0].variants[0]),
        layout_(plan, variant_, placements),
        replicas_(plan, options),
        loaded_(plan, options, 0, nullptr),
        device_(loaded_.device()) {
    const Device::Scope scope(device_);
    for (Upload& upload : uploads_) upload = {device_.allocate_pinned(layout_.upload_end), recorded_event()};
    download_ = device_.allocate_pinned(layout_.download_end - layout_.download_begin);
    done_ = recorded_event();
  }

  // The last step may still be running, on a stream that is not ours.
  ~CudaRunner() override {
    const Device::Scope scope(device_);
    loaded_.drain(done_);
  }

  int64_t block_bytes() const override { return layout_.end + plan_.arena_bytes; }

  void run(const Call& call) override {
    replicas_.meet(0, 0);
    const Device::Scope scope(device_);
    auto* const stream = static_cast<CUstream>(call.stream);
    const std::span<void* const> tensors = call.tensors;
    std::byte* block = call.block != nullptr ? call.block : own_block();
    bind(block, tensors);
    device_.wait(stream, done_);  // The stream may not be the last call's.
    fill_slots(block, tensors, stream);
    loaded_.queue(variant_, stream);
    for (const auto& [tensor, route, extent] : layout_.slots) {
      if (route == Route::to_device)
        device_.copy_on_device(tensors[tensor], block + extent.offset, extent.bytes, stream);
    }
    const int64_t download_bytes = layout_.download_end - layout_.download_begin;
    device_.copy_to_host(download_, block + layout_.download_begin, download_bytes, stream);
    device_.record(done_, stream);

    if (download_bytes > 0) loaded_.wait(done_);
    if (const plan::Status status = loaded_.wait_for_commit(variant_); status.check != 0)
      report_failure(plan_, variant_, status);
    for (const auto& [tensor, route, extent] : layout_.slots) {
      if (route == Route::both_ways || route == Route::to_host)
        std::memcpy(tensors[tensor], download_ + extent.offset - layout_.download_begin, extent.bytes);
    }
  }

 private:
  struct Upload {
    std::byte* pinned = nullptr;
    CUevent sent = nullptr;
  };

  CUevent recorded_event() {
    CUevent event = device_.create_event();
    device_.record(event, loaded_.stream());
    return event;
  }

  std::byte* own_block() {
    if (own_block_ == nullptr) {
      device_.require(plan_.arch, block_bytes());
      own_block_ = device_.allocate(block_bytes());
    }
    return own_block_;
  }

  /// Does nothing unless the block or some state has moved.
  void bind(std::byte* block, std::span<void* const> tensors) {
    places_.assign(tensors.begin(), tensors.end());
    for (const Slot& slot : layout_.slots) places_[slot.tensor] = block + slot.extent.offset;
    places_.push_back(block + layout_.end);
    if (places_ == bound_places_) return;
    bound_places_.clear();
    const auto inputs = places_.begin() + std::ssize(plan_.state);
    const auto outputs = inputs + std::ssize(variant_.inputs);
    cuda::Binding binding{block + layout_.end, {}, {inputs, outputs}, {outputs, places_.end() - 1}};
    for (void* place : std::span(places_.begin(), inputs))
      binding.state.push_back(static_cast<std::byte*>(place));
    loaded_.bind(variant_, binding);
    bound_places_ = places_;
  }

  void fill_slots(std::byte* block, std::span<void* const> tensors, CUstream stream) {
    const Upload& upload = uploads_[calls_++ % uploads_.size()];
    loaded_.wait(upload.sent);
    for (const auto& [tensor, route, extent] : layout_.slots) {
      if (route == Route::from_host || route == Route::both_ways)
        std::memcpy(upload.pinned + extent.offset, tensors[tensor], extent.bytes);
      if (route == Route::from_device)
        device_.copy_on_device(block + extent.offset, tensors[tensor], extent.bytes, stream);
    }
    device_.copy_to_device(block, upload.pinned, layout_.upload_end, stream);
    device_.record(upload.sent, stream);
  }

  const plan::Plan& plan_;
  const plan::Variant& variant_;
  Layout layout_;
  Replicas replicas_;
  cuda::LoadedPlan loaded_;
  Device& device_;
  std::array<Upload, 2> uploads_;  ///< Used in turn, so the host may be two steps ahead.
  size_t calls_ = 0;
  std::byte* download_ = nullptr;
  CUevent done_ = nullptr;
  std::byte* own_block_ = nullptr;
  std::vector<void*> places_;  ///< Where the kernels find each tensor, and then the arena.
  std::vector<void*> bound_places_;
};

}  // namespace

std::unique_ptr<EmbeddedRunner> make_cuda_runner(const plan::Plan& plan, const Options& options,
                                                 std::span<const Placement> placements) {
  return std::make_unique<CudaRunner>(plan, options, placements);
}

}  // namespace gradplan::runtime
