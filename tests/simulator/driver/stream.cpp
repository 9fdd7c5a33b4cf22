#include "tests/simulator/driver/stream.h"

#include "tests/simulator/driver/driver.h"

namespace gradplan::simulator {

void Stream::run_until(uint64_t position) {
  while (started_ < position) {
    const Work work = std::move(queue_.front());
    queue_.pop_front();
    ++started_;
    try {
      work();
    } catch (const Fault& fault) {
      Driver::instance().fail_for_good(fault);
    }
  }
}

bool Stream::poll(uint64_t position) {
  if (has_reached(position)) return true;
  if (polled_ < position) {
    polled_ = position;
    return false;
  }
  run_until(position);
  return true;
}

}  // namespace gradplan::simulator
