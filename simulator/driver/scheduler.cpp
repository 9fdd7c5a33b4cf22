#include "simulator/driver/scheduler.h"

#include <algorithm>

#include "simulator/driver/driver.h"

namespace gradplan::simulator {
namespace {

/// The streams' priorities last for about this many pieces of work.
constexpr uint64_t kTurnLength = 8;

void merge(Clock& clock, const Clock& other) {
  for (const auto& [stream, position] : other) clock[stream] = std::max(clock[stream], position);
}

void run_next(Stream& stream) {
  const Stream::Work work = std::move(stream.queue.front().work);
  stream.queue.pop_front();
  ++stream.started;
  try {
    if (work) work();
  } catch (const Fault& fault) {
    Driver::instance().fail_for_good(fault);
  }
}

}  // namespace

void Scheduler::push(const std::shared_ptr<Stream>& stream, Stream::Work work, std::vector<Marker> after,
                     const Footprint& footprint) {
  for (const Marker& marker : after) merge(stream->clock, marker.clock);
  // All later work follows what the host has waited for, so clocks need not repeat it.
  std::erase_if(stream->clock, [&](const auto& entry) {
    return host_.contains(entry.first) && host_.at(entry.first) >= entry.second;
  });
  races_.add(footprint, *stream, host_);
  stream->queue.push_back({std::move(work), std::move(after)});
  stream->clock[stream->number] = stream->end();
  if (std::ranges::find(busy_streams_, stream) == busy_streams_.end()) busy_streams_.push_back(stream);
}

void Scheduler::wait(const Marker& marker) {
  if (is_lazy_) run_only_for(marker);
  while (!marker.has_run()) run_any();
  merge(host_, marker.clock);
  std::erase_if(busy_streams_, [&](const auto& stream) { return has_waited_for({stream, stream->end()}); });
}

// The newest stream goes first, against the order that a program with a missing wait most likely hopes for.
void Scheduler::wait_for_all() {
  while (!busy_streams_.empty()) wait(Marker::end_of(busy_streams_.back()));
}

bool Scheduler::poll(const Marker& marker) {
  if (!marker.has_run() && marker.stream->polled < marker.position) {
    marker.stream->polled = marker.position;
    return false;
  }
  const std::unique_ptr<bool, void (*)(bool*)> ends(&is_polling_, [](bool* flag) { *flag = false; });
  is_polling_ = true;
  wait(marker);
  return true;
}

bool Scheduler::has_waited_for(const Marker& marker) const {
  const auto known = host_.find(marker.stream->number);
  return marker.position <= (known == host_.end() ? 0 : known->second);
}

// Work follows only earlier work, so no stream is twice in this recursion.
void Scheduler::run_only_for(const Marker& marker) {
  while (!marker.has_run()) {
    for (const Marker& before : marker.stream->queue.front().after) run_only_for(before);
    run_next(*marker.stream);
  }
}

void Scheduler::run_any() {
  if (random_() % kTurnLength == 0) std::ranges::shuffle(busy_streams_, random_);
  run_next(**std::ranges::find_if(busy_streams_, [](const std::shared_ptr<Stream>& stream) {
    return !stream->queue.empty() && std::ranges::all_of(stream->queue.front().after, &Marker::has_run);
  }));
}

}  // namespace gradplan::simulator
