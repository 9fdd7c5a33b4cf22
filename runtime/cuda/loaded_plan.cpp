#include "runtime/cuda/loaded_plan.h"

#include <algorithm>

#include "plan/collectives.h"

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
      code_(fit_for(device_, plan, owners_bytes), plan),
      streams_(device_, plan),
      stream_(device_.create_stream()),
      capturing_stream_(device_.create_stream()),
      constants_(device_.allocate(std::ssize(plan.constants))),
      status_(device_.allocate(sizeof(plan::Status))),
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

void LoadedPlan::bind(const plan::Variant& variant, const Binding& binding) {
  for (size_t slot = 0; slot < binding.state.size(); ++slot) {
    user_check(reinterpret_cast<uintptr_t>(binding.state[slot]) % kStateAlignment == 0,
               "on a GPU, the state '{}' must be aligned to {} bytes", plan_.state[slot].variable.name,
               kStateAlignment);
  }
  ArgumentTable arguments(variant, {binding.state, constants_, binding.arena, status_});
  arguments.bind(binding.inputs, binding.outputs);
  programs_.erase(&variant);
  programs_[&variant].launches.emplace(device_, plan_, variant, code_, std::move(arguments));
  programs_[&variant].has_collectives = plan::has_collectives(variant);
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
                device_.copy_to_host(reported_, status_, sizeof(plan::Status), stream);
                device_.record(committed_, stream, commit_flags);
              }};
}

// NCCL wants a collective to be captured, or replayed, by all of the ranks or by none. So when one rank's
// memory has moved, all start again.
void LoadedPlan::join_replicas(Program& program) {
  if (!code_.nccl) code_.nccl = Nccl::of(communicator_, ordinal_);
  code_.nccl->require_contact();
  enum Readiness : uint8_t { for_launches, for_capture, for_replay };
  const Readiness own =
      timer_ || !program.has_run ? for_launches : (program.replay ? for_replay : for_capture);
  const uint64_t least = std::ranges::min(communicator_->all_gather(own));
  if (least == for_launches) program.has_run = false;
  if (least == for_capture) program.replay = nullptr;
}

// The kernels guard the state themselves, so the whole step is queued before its status is known.
void LoadedPlan::queue(const plan::Variant& variant, CUstream stream) {
  Program& program = programs_.at(&variant);
  if (program.has_collectives) join_replicas(program);
  *reported_ = kNotReported;
  if (timer_ || !std::exchange(program.has_run, true)) {
    if (timer_) timer_->start_step(variant, stream);
    streams_.queue(variant, {.end = std::ssize(variant.launches), .holds_commit_point = true},
                   work_of(*program.launches, CU_EVENT_RECORD_DEFAULT), stream);
    return;
  }
  if (!program.replay) {
    // An external record is a node of the graph, so the host can wait for it in the middle of a replay.
    const Work work = work_of(*program.launches, CU_EVENT_RECORD_EXTERNAL);
    program.replay = std::make_shared<std::optional<Replay>>(
        std::in_place, device_, variant, capturing_stream_,
        [&](const Stretch& stretch) { streams_.queue(variant, stretch, work, capturing_stream_); });
    if (program.has_collectives) code_.nccl->will_drop(program.replay);
  }
  program.replay->value().launch(stream);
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
