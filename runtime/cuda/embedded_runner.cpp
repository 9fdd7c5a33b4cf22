#include "runtime/embedded_runner.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "plan/launches.h"
#include "runtime/cuda/extent.h"
#include "runtime/cuda/loaded_plan.h"
#include "runtime/replicas/replicas.h"
#include "runtime/run_progress.h"

namespace gradplan::runtime {
namespace {

using cuda::Device;

/// How a tensor gets to its slot and back. Slots lie in this order, so that all that comes from the host
/// takes one copy in a plan with no pause, and so does all that goes back at the end.
enum class Route : uint8_t {
  from_host,
  both_ways,
  to_host,
  to_host_at_pause,
  from_device,
  to_device,
  to_device_at_pause,
  in_place
};

struct Slot {
  size_t tensor = 0;
  Route route = Route::in_place;
  cuda::Extent extent;
  int64_t stretch = 0;  ///< The first that needs what comes in, or the one that ends at an output's pause.
};

/// The slots of all but the state that is used in place.
struct Layout {
  Layout(const plan::Plan& plan, const plan::Variant& variant, std::span<const Placement> placements,
         std::vector<int64_t> stretches) {
    const size_t inputs_end = plan.state.size() + variant.inputs.size();
    internal_check(placements.size() == inputs_end + variant.outputs.size(), "each tensor needs a placement");
    const std::vector<bool> is_written = plan::written_state(plan, variant);
    std::vector<std::pair<Route, plan::Slot>> tensors;
    const auto is_on_device = [&] { return placements[tensors.size()] == Placement::device; };
    for (const plan::StateSlot& state : plan.state) {
      const bool returns = placements[tensors.size()] == Placement::host && is_written[tensors.size()];
      has_host_state |= state.variable.is_on_host;
      tensors.emplace_back(is_on_device() || state.variable.is_on_host
                               ? Route::in_place
                               : (returns ? Route::both_ways : Route::from_host),
                           plan::Slot{{}, state.variable.type, state.strides});
    }
    for (const plan::Slot& input : variant.inputs)
      tensors.emplace_back(is_on_device() ? Route::from_device : Route::from_host, input);
    for (const plan::Slot& output : variant.outputs)
      tensors.emplace_back(is_on_device() ? Route::to_device : Route::to_host, output);
    for (int64_t stretch = 0; stretch < plan::last_stretch(variant); ++stretch) {
      const std::optional<int64_t> output = variant.pauses[stretch].output;
      if (!output) continue;
      Route& route = tensors[inputs_end + *output].first;
      route = route == Route::to_device ? Route::to_device_at_pause : Route::to_host_at_pause;
      stretches[inputs_end + *output] = stretch;
    }

    std::vector<size_t> order(tensors.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](size_t tensor) { return stretches[tensor]; });
    const auto add = [&](Route route) {
      for (const size_t tensor : order) {
        const auto& [its_route, slot] = tensors[tensor];
        if (its_route == route)
          slots.push_back({tensor, route, cuda::append(end, slot.type, slot.strides), stretches[tensor]});
      }
      return end;
    };
    download_begin = add(Route::from_host);
    upload_end = add(Route::both_ways);
    download_end = add(Route::to_host);
    shown_end = add(Route::to_host_at_pause);
    for (const Route route : {Route::from_device, Route::to_device, Route::to_device_at_pause}) add(route);
  }

  std::vector<Slot> slots;
  int64_t upload_end = 0;
  int64_t download_begin = 0;
  int64_t download_end = 0;
  int64_t shown_end = 0;  ///< What the pauses download follows the rest.
  int64_t end = 0;
  bool has_host_state = false;
};

class CudaRunner final : public EmbeddedRunner {
 public:
  CudaRunner(const plan::Plan& plan, const Options& options, std::span<const Placement> placements)
      : plan_(plan),
        variant_(plan.entries[0].variants[0]),
        progress_(plan, options),
        layout_(plan, variant_, placements, progress_.first_stretches()),
        replicas_(plan, options),
        loaded_(plan, options, 0, nullptr),
        device_(loaded_.device()) {
    const Device::Scope scope(device_);
    for (Upload& upload : uploads_) upload = {device_.allocate_pinned(layout_.upload_end), recorded_event()};
    download_ = device_.allocate_pinned(layout_.shown_end - layout_.download_begin);
    if (!variant_.pauses.empty())
      pause_status_ = new (device_.allocate_pinned(sizeof(plan::Status))) plan::Status;
    paused_ = recorded_event();
    done_ = recorded_event();
  }

  // The last step may still be running, on a stream that is not ours.
  ~CudaRunner() override {
    const Device::Scope scope(device_);
    loaded_.drain(done_);
  }

  int64_t block_bytes() const override { return layout_.end + plan_.arena_bytes; }

  std::string tuning() const override { return loaded_.tuner().report(); }

  void run(const Call& call) override {
    const plan::Leg leg = progress_.start(call);
    if (progress_.communicates(leg)) replicas_.meet(0, 0);
    const Device::Scope scope(device_);
    auto* const stream = static_cast<CUstream>(call.stream);
    std::byte* block = call.block != nullptr ? call.block : own_block();
    bind(block, progress_.tensors());
    device_.wait(stream, done_);  // The stream may not be the last call's.
    fill_slots(block, leg, stream);
    loaded_.queue(variant_, stream, leg,
                  [&](int64_t pause) { show(block, pause, pause > leg.last, stream); });
    const bool ends = leg.last == plan::last_stretch(variant_);
    if (ends) empty_slots(block, stream);
    device_.record(done_, stream);

    // The host may touch its own memory as soon as the call returns.
    if (layout_.has_host_state) loaded_.wait(done_);
    if (!ends || leg.first < leg.last) collect_shown(leg);
    const bool has_status = !ends && variant_.pauses[leg.last].checks > 0;
    progress_.finish(leg, ends ? collect() : (has_status ? *pause_status_ : plan::Status()));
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

  /// Each tensor comes in with the first leg that needs it.
  void fill_slots(std::byte* block, plan::Leg leg, CUstream stream) {
    const Upload& upload = uploads_[calls_++ % uploads_.size()];
    loaded_.wait(upload.sent);
    int64_t begin = 0;  // The neighboring slots that wait for one copy.
    int64_t end = 0;
    const auto send = [&] {
      device_.copy_to_device(block + begin, upload.pinned + begin, end - begin, stream);
    };
    for (const auto& [tensor, route, extent, stretch] : layout_.slots) {
      if (!leg.holds(stretch)) continue;
      const void* source = progress_.tensors()[tensor];
      if (route == Route::from_device)
        device_.copy_on_device(block + extent.offset, source, extent.bytes, stream);
      if (route != Route::from_host && route != Route::both_ways) continue;
      std::memcpy(upload.pinned + extent.offset, source, extent.bytes);
      if (extent.offset != end) {
        send();
        begin = extent.offset;
      }
      end = extent.offset + round_up(extent.bytes, plan::alignment(plan::Target::cuda));
    }
    send();
    device_.record(upload.sent, stream);
  }

  /// Queues the copies of a pause's output, and of its status if the call stops there.
  void show(const std::byte* block, int64_t pause, bool stops, CUstream stream) {
    for (const auto& [tensor, route, extent, stretch] : layout_.slots) {
      if (stretch != pause - 1) continue;
      if (route == Route::to_device_at_pause)
        device_.copy_on_device(progress_.tensors()[tensor], block + extent.offset, extent.bytes, stream);
      if (route == Route::to_host_at_pause)
        device_.copy_to_host(downloaded(extent), block + extent.offset, extent.bytes, stream);
    }
    if (stops && variant_.pauses[pause - 1].checks > 0)
      device_.copy_to_host(pause_status_, loaded_.status_of(pause), sizeof(plan::Status), stream);
    device_.record(paused_, stream);
  }

  void collect_shown(plan::Leg leg) {
    loaded_.wait(paused_);
    for (const auto& [tensor, route, extent, stretch] : layout_.slots) {
      if (route == Route::to_host_at_pause && leg.holds(stretch))
        std::memcpy(progress_.tensors()[tensor], downloaded(extent), extent.bytes);
    }
  }

  void empty_slots(const std::byte* block, CUstream stream) {
    for (const Slot& slot : layout_.slots) {
      if (slot.route != Route::to_device) continue;
      device_.copy_on_device(progress_.tensors()[slot.tensor], block + slot.extent.offset, slot.extent.bytes,
                             stream);
    }
    device_.copy_to_host(download_, block + layout_.download_begin,
                         layout_.download_end - layout_.download_begin, stream);
  }

  /// Waits for the commit point, or for the whole step if that writes to the host.
  plan::Status collect() {
    if (layout_.download_end > layout_.download_begin) loaded_.wait(done_);
    const plan::Status status = loaded_.wait_for_commit(variant_);
    for (const Slot& slot : layout_.slots) {
      if (status.check == 0 && (slot.route == Route::both_ways || slot.route == Route::to_host))
        std::memcpy(progress_.tensors()[slot.tensor], downloaded(slot.extent), slot.extent.bytes);
    }
    return status;
  }

  std::byte* downloaded(const cuda::Extent& extent) const {
    return download_ + extent.offset - layout_.download_begin;
  }

  const plan::Plan& plan_;
  const plan::Variant& variant_;
  RunProgress progress_;
  Layout layout_;
  Replicas replicas_;
  cuda::LoadedPlan loaded_;
  Device& device_;
  std::array<Upload, 2> uploads_;  ///< Used in turn, so the host may be two steps ahead.
  size_t calls_ = 0;
  std::byte* download_ = nullptr;
  plan::Status* pause_status_ = nullptr;  ///< Pinned.
  CUevent paused_ = nullptr;              ///< The latest pause's downloads have ended.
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

std::shared_ptr<std::byte> allocate_pinned(int device, int64_t bytes) {
  const auto owner = std::make_shared<Device>(device);
  const Device::Scope scope(*owner);
  return {owner, owner->allocate_pinned(bytes)};
}

}  // namespace gradplan::runtime
