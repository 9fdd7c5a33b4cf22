#include "runtime/cuda/loaded_plan.h"

#include <algorithm>

namespace gradplan::runtime::cuda {
namespace {

constexpr plan::Status kNotReported{.check = -1};
/// The widest access of a kernel.
constexpr uintptr_t kStateAlignment = 16;

/// A launcher may show each replica only its own GPU, which is then number 0.
int ordinal_for(const Options& options) {
  return options.communicator && Driver().devices == 1 ? 0 : options.device;
}

Device& fit_for(Device& device, const plan::Plan& plan, int64_t owners_bytes) {
  device.require(plan.arch, owners_bytes + std::ssize(plan.constants));
  return device;
}

}  // namespace

LoadedPlan::LoadedPlan(const plan::Plan& plan, const Options& options, int64_t owners_bytes, Trace* trace)
    : plan_(plan),
      communicator_(options.communicator),
      ordinal_(ordinal_for(options)),
      device_(ordinal_),
      scope_(std::in_place, device_),
      code_(fit_for(device_, plan, owners_bytes), plan, options.is_deterministic),
      streams_(device_, plan),
      stream_(device_.create_stream()),
      capturing_stream_(device_.create_stream()),
      constants_(device_.allocate(std::ssize(plan.constants))),
      statuses_(device_.allocate((count_statuses(plan) - 1) * kStatusStride + sizeof(plan::Status))),
      host_arena_(device_.allocate_pinned(plan.host_arena_bytes)),
      reported_(new (device_.allocate_pinned(sizeof(plan::Status))) plan::Status),
      committed_(device_.create_event()) {
  if (trace != nullptr && trace->is_on()) timer_.emplace(device_, *trace);
  device_.copy_to_device(constants_, plan.constants.data(), std::ssize(plan.constants), stream_);
  device_.synchronize(stream_);
  scope_.reset();
}

LoadedPlan::~LoadedPlan() {
  scope_.emplace(device_);
  device_.drain();
}

void LoadedPlan::tune(const plan::Variant& variant, std::span<std::byte> free_memory, CUstream stream) {
  if (!code_.tuner.is_undecided(variant)) return;
  CUevent idle = device_.create_event();
  device_.record(idle, stream);
  wait(idle);
  code_.tuner.decide(variant, constants_, free_memory);
  if (timer_) timer_->trace().set_tuning(code_.tuner.report());
}

// A graph holds the ways that it was captured with.
void LoadedPlan::share_ways() {
  if (!code_.tuner.share(*communicator_)) return;
  for (auto& [variant, program] : programs_) {
    for (Part& part : program.parts) part = {.has_collectives = part.has_collectives};
  }
  if (timer_) timer_->trace().set_tuning(code_.tuner.report());
}

void LoadedPlan::bind(const plan::Variant& variant, const Binding& binding) {
  for (size_t slot = 0; slot < binding.state.size(); ++slot) {
    user_check(reinterpret_cast<uintptr_t>(binding.state[slot]) % kStateAlignment == 0,
               "on a GPU, the state '{}' must be aligned to {} bytes", plan_.state[slot].variable.name,
               kStateAlignment);
  }
  ArgumentTable arguments(variant, {binding.state, constants_, binding.arena, statuses_, host_arena_});
  arguments.bind(binding.inputs, binding.outputs);
  programs_.erase(&variant);
  Program& program = programs_[&variant];
  program.arena = binding.arena;
  program.launches.emplace(device_, plan_, variant, code_, std::move(arguments));
  for (int64_t stretch = 0; stretch <= plan::last_stretch(variant); ++stretch)
    program.parts.push_back({.has_collectives = plan::communicates(variant, {stretch, stretch})});
}

Work LoadedPlan::work_of(const Launches& launches, CUevent_record_flags commit_flags) {
  return {.launch =
              [this, &launches](size_t index, CUstream stream) {
                if (timer_) {
                  timer_->time(launches, index, stream);
                } else {
                  launches.queue(index, stream);
                }
              },
          .report =
              [this, commit_flags](CUstream stream) {
                device_.copy_to_host(reported_, statuses_, sizeof(plan::Status), stream);
                device_.record(committed_, stream, commit_flags);
              }};
}

// NCCL wants a collective to be captured, or replayed, by all of the ranks or by none. So when one rank's
// memory has moved, all start again.
void LoadedPlan::join_replicas(std::span<Part> parts) {
  if (!code_.nccl) code_.nccl = Nccl::of(communicator_, ordinal_);
  code_.nccl->require_contact();
  enum Readiness : uint8_t { for_sharing_ways, for_launches, for_capture, for_replay };
  Readiness own = for_replay;
  for (const Part& part : parts) {
    if (part.has_collectives)
      own = std::min(own, timer_ || !part.has_run ? for_launches : (part.replay ? for_replay : for_capture));
  }
  if (code_.tuner.has_news()) own = for_sharing_ways;
  const uint64_t least = std::ranges::min(communicator_->all_gather(own));
  if (least == for_sharing_ways) share_ways();
  for (Part& part : parts) {
    if (part.has_collectives && least <= for_launches) part.has_run = false;
    if (part.has_collectives && least == for_capture) part.replay = nullptr;
  }
}

void LoadedPlan::queue(const plan::Variant& variant, CUstream stream, plan::Leg leg,
                       const std::function<void(int64_t)>& at_pause) {
  Program& program = programs_.at(&variant);
  if (!program.is_tuned) tune(variant, {program.arena, static_cast<size_t>(plan_.arena_bytes)}, stream);
  program.is_tuned = true;
  const std::span<Part> parts = std::span(program.parts).subspan(leg.first, leg.last + 1 - leg.first);
  if (std::ranges::any_of(parts, &Part::has_collectives)) join_replicas(parts);
  for (int64_t stretch = leg.first; stretch <= leg.last; ++stretch) {
    queue_stretch(variant, program, stretch, stream);
    if (stretch < plan::last_stretch(variant)) at_pause(stretch + 1);
  }
}

// The kernels guard the state themselves, so the whole step is queued before its status is known.
void LoadedPlan::queue_stretch(const plan::Variant& variant, Program& program, int64_t stretch,
                               CUstream stream) {
  Part& part = program.parts[stretch];
  const Stretch whole{.first = plan::first_launch(variant, stretch),
                      .end = plan::first_launch(variant, stretch + 1),
                      .holds_commit_point = stretch == plan::last_stretch(variant)};
  if (whole.holds_commit_point) *reported_ = kNotReported;
  if (timer_ || !std::exchange(part.has_run, true)) {
    if (timer_) timer_->start_step(variant, stream);
    streams_.queue(variant, whole, work_of(*program.launches, CU_EVENT_RECORD_DEFAULT), stream);
    return;
  }
  if (!part.replay) {
    // An external record is a node of the graph, so the host can wait for it in the middle of a replay.
    const Work work = work_of(*program.launches, CU_EVENT_RECORD_EXTERNAL);
    part.replay = std::make_shared<std::optional<Replay>>(
        std::in_place, device_, variant, whole, capturing_stream_,
        [&](const Stretch& piece) { streams_.queue(variant, piece, work, capturing_stream_); });
    if (part.has_collectives) code_.nccl->will_drop(part.replay);
  }
  part.replay->value().launch(stream);
}

plan::Status LoadedPlan::wait_for_commit(const plan::Variant& variant) {
  if (timer_) timer_->collect();
  if (variant.checks.empty()) return {};
  wait(committed_);
  internal_check(reported_->check != kNotReported.check, "the GPU did not report the step's status");
  return *reported_;
}

void LoadedPlan::wait(CUevent event) {
  if (code_.nccl) code_.nccl->wait(event);
  device_.synchronize(event);
}

void LoadedPlan::drain(CUevent event) noexcept {
  try {
    wait(event);
  } catch (const std::exception&) {
    device_.driver().event_synchronize(event);  // NCCL is aborted by now, so its work ends.
  }
}

}  // namespace gradplan::runtime::cuda
