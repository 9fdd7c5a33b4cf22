#include "tools/run/stepper.h"

namespace gradplan::run {

Stepper::Stepper(runtime::Instance& instance, size_t entry, Feed& feed, const BatchCursor& cursor,
                 int64_t steps)
    : instance_(instance), entry_(entry), feed_(feed), steps_left_(steps) {
  if (instance.plan().target == plan::Target::cuda) ahead_.emplace(cursor);
}

void Stepper::run(const Batch& batch, std::span<void* const> outputs) {
  if (!ahead_) {
    instance_.run(entry_, variant_of(batch), feed_.load(batch), outputs);
    return;
  }
  if (!is_sent_) send(batch);
  instance_.start();
  is_sent_ = --steps_left_ > 0 && send_next();
  instance_.finish(outputs);
}

size_t Stepper::variant_of(const Batch& batch) const {
  return instance_.plan().entries[entry_].variants[0].ranges.empty() ? batch.variant : 0;
}

void Stepper::send(const Batch& batch) { instance_.send(entry_, variant_of(batch), feed_.load(batch)); }

bool Stepper::send_next() {
  ahead_->advance();
  try {
    send(ahead_->batch());
    return true;
  } catch (const UserError&) {
    return false;  // This step's results come first. The next one meets the error again.
  }
}

}  // namespace gradplan::run
