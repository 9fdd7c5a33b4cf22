#include "tests/simulator/instructions/memory_access.h"

namespace gradplan::simulator {

void MemoryAccess::enter_window(int lane) {
  window_ = &warp_.block().addresses.nearest(address_);
  if (!window_->contains(address_, bytes_)) fail(FaultKind::out_of_bounds, lane, "");
  const Space named = instruction_.form.space;
  if (named != Space::generic && named != window_->space) {
    fail(FaultKind::forbidden_access, lane,
         fmt::format(", but the instruction is for {} memory", to_string(named)));
  }
  const bool writes = kind_ == AccessKind::write || kind_ == AccessKind::atomic;
  if (writes && !window_->writable) fail(FaultKind::forbidden_access, lane, ", which is read-only");
  if (kind_ != AccessKind::write && !window_->readable)
    fail(FaultKind::forbidden_access, lane, ", which is write-only");
}

void MemoryAccess::check_race(int lane, Place place) {
  const std::optional<Conflict> conflict =
      place.region->history().record(place.offset, bytes_, kind_, warp_.accessor(lane, window_->space));
  if (!conflict) return;
  const char* reason = kind_ == AccessKind::cached_read ? "during the launch, unseen by a non-coherent load"
                                                        : "with no barrier between";
  fail(FaultKind::race, lane,
       fmt::format(", which {} {} {}", warp_.block().describe_thread(conflict->epoch, conflict->thread),
                   conflict->wrote ? "wrote" : "read", reason));
}

void MemoryAccess::fail(FaultKind kind, int lane, const std::string& remark) const {
  const char* verb = kind_ == AccessKind::write    ? "writes"
                     : kind_ == AccessKind::atomic ? "updates"
                                                   : "reads";
  warp_.fail(
      kind, instruction_, lane,
      fmt::format("{} {} bytes at {}{}", verb, bytes_, warp_.block().addresses.describe(address_), remark));
}

}  // namespace gradplan::simulator
