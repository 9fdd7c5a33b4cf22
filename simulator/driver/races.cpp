#include "simulator/driver/races.h"

namespace gradplan::simulator {
namespace {

const char* verb(bool writes) { return writes ? "writes" : "reads"; }

}  // namespace

void RaceDetector::add(const Footprint& footprint, const Stream& stream, const Clock& host) {
  std::vector<Touch> touches = footprint.touches;
  touches.push_back({.place = {nullptr, std::bit_cast<uintptr_t>(footprint.pinned.data())},
                     .bytes = footprint.pinned.size(),
                     .writes = footprint.writes_pinned});
  std::erase_if(touches, [](const Touch& touch) { return touch.bytes == 0; });
  const auto for_each_history = [&](const Touch& touch, auto visit) {
    histories_[touch.place.region].for_each(touch.place.offset, touch.place.offset + touch.bytes, visit);
  };
  const auto has_ended = [](const Access& access, const Clock& clock) {
    const auto known = clock.find(access.stream);
    return known != clock.end() && known->second >= access.position;
  };

  for (const Touch& touch : touches) {
    for_each_history(touch, [&](const History& history, uint64_t begin, uint64_t end) {
      for (const Access& earlier : history) {
        if (!(touch.writes || earlier.writes) || has_ended(earlier, stream.clock) || has_ended(earlier, host))
          continue;
        fault(FaultKind::race,
              "{} {} bytes {} up to {} of {} that {} {} on another stream, with no wait between",
              footprint.name, verb(touch.writes), begin, end,
              touch.place.region != nullptr ? "an allocation" : "pinned memory", *earlier.name,
              verb(earlier.writes));
      }
    });
  }

  const auto name = std::make_shared<const std::string>(footprint.name);
  for (const Touch& touch : touches) {
    const Access access{stream.number, stream.end() + 1, touch.writes, name};
    if (touch.writes) {
      histories_[touch.place.region].assign(touch.place.offset, touch.place.offset + touch.bytes, {access});
      continue;
    }
    for_each_history(touch, [&](History& history, uint64_t, uint64_t) {
      std::erase_if(history, [&](const Access& old) {
        return (!old.writes && old.stream == stream.number) || has_ended(old, host);
      });
      history.push_back(access);
    });
  }
}

}  // namespace gradplan::simulator
