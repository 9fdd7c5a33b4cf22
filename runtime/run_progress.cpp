#include "runtime/run_progress.h"

#include <algorithm>

#include "runtime/replicas/replicas.h"

namespace gradplan::runtime {

RunProgress::RunProgress(const plan::Plan& plan, const Options& options)
    : plan_(plan),
      variant_(plan.entries[0].variants[0]),
      first_stretches_(plan::first_stretches(plan, variant_)),
      tensors_(first_stretches_.size()) {
  if (options.communicator && options.allows_other_plans) own_rank_ = options.communicator->rank();
  for (int64_t stretch = 0; stretch <= plan::last_stretch(variant_); ++stretch)
    communicates_.push_back(plan::communicates(variant_, {stretch, stretch}));
}

plan::Leg RunProgress::start(const EmbeddedRunner::Call& call) {
  const int64_t pauses = std::ssize(variant_.pauses);
  user_check(call.from_pause == 0 || (call.from_pause == stopped_at_ && call.block == block_),
             "no run in this block is stopped at pause {}", call.from_pause);
  user_check(call.to_pause == 0 || (call.from_pause < call.to_pause && call.to_pause <= pauses),
             "a call cannot run from pause {} to pause {} of {}", call.from_pause, call.to_pause, pauses);
  const plan::Leg leg{call.from_pause, call.to_pause == 0 ? pauses : call.to_pause - 1};
  for (size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
    if (first_stretches_[tensor] > leg.last) continue;
    if (call.tensors[tensor] == nullptr) user_error("the tensor '{}' has no memory", name_of(tensor));
    tensors_[tensor] = call.tensors[tensor];
  }
  stopped_at_ = 0;
  block_ = call.block;
  return leg;
}

void RunProgress::finish(plan::Leg leg, const plan::Status& status) {
  if (leg.last < plan::last_stretch(variant_)) stopped_at_ = leg.last + 1;
  if (status.check == 0) return;
  if (stopped_at_ > 0) throw DataError(variant_, status);
  report_failure(plan_, variant_, status, own_rank_);
}

bool RunProgress::communicates(plan::Leg leg) const {
  return std::ranges::any_of(communicates_.begin() + leg.first, communicates_.begin() + leg.last + 1,
                             std::identity());
}

const std::string& RunProgress::name_of(size_t tensor) const {
  if (tensor < plan_.state.size()) return plan_.state[tensor].variable.name;
  const size_t slot = tensor - plan_.state.size();
  const size_t inputs = variant_.inputs.size();
  return slot < inputs ? variant_.inputs[slot].name : variant_.outputs[slot - inputs].name;
}

}  // namespace gradplan::runtime
