#include "runtime/cuda/streams.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/launch_order.h"

namespace gradplan::runtime::cuda {
namespace {

/// The last launch that writes the final status, if the variant has checks.
std::optional<int64_t> status_writer(const plan::Variant& variant) {
  const auto writes_status = [&](const plan::Argument& argument) {
    const plan::Buffer& buffer = variant.buffers[argument.buffer];
    return argument.access != plan::Access::read && buffer.space == plan::Space::status && buffer.slot == 0;
  };
  for (int64_t index = variant.commit_point - 1; index >= 0 && !variant.checks.empty(); --index) {
    if (std::ranges::any_of(variant.launches[index].arguments, writes_status)) return index;
  }
  return std::nullopt;
}

std::set<int64_t> awaited_launches(const plan::Variant& variant) {
  std::set<int64_t> awaited;
  for (const plan::Launch& launch : variant.launches)
    awaited.insert(launch.waits.begin(), launch.waits.end());
  if (const auto writer = status_writer(variant)) awaited.insert(*writer);
  return awaited;
}

}  // namespace

/// One call of queue().
class Streams::Pass {
 public:
  Pass(const Streams& owner, const plan::Variant& variant, const Work& work)
      : owner_(owner),
        device_(owner.device_),
        streams_(owner.streams_),
        variant_(variant),
        work_(work),
        is_forked_(streams_.size()),
        seen_(streams_.size(), std::vector<int64_t>(streams_.size())) {
    for (const int64_t launch : awaited_launches(variant))
      signals_.emplace(launch, Signal{owner.events_[signals_.size()]});
  }

  void run(const Stretch& stretch) {
    device_.record(owner_.fork_, streams_[0]);
    is_forked_[0] = true;
    const std::optional<int64_t> writer = status_writer(variant_);
    if (stretch.holds_commit_point && writer) {
      queue_launches(stretch.first, variant_.commit_point, stretch.next_loop);
      const size_t reporter = streams_.size() - 1;
      work_.report(prepare(reporter, std::span(&*writer, 1)));
      queue_launches(variant_.commit_point, stretch.end, stretch.next_loop);
    } else {
      for (int64_t trip = 0; trip < stretch.trips; ++trip) {
        if (trip > 0) end_trip(variant_.loops[stretch.next_loop - 1]);
        queue_launches(stretch.first, stretch.end, stretch.next_loop);
      }
    }
    for (size_t stream = 1; stream < streams_.size(); ++stream) {
      if (is_forked_[stream]) follow(0, stream);
    }
  }

 private:
  struct Signal {
    CUevent event;
    int64_t serial = 0;  ///< Of its latest record. With none, the launch has ended before this stretch.
  };

  void queue_launches(int64_t first, int64_t end, size_t next_loop) {
    const auto queue_launch = [&](int64_t index) {
      const plan::Launch& launch = variant_.launches[index];
      CUstream stream = prepare(launch.stream, launch.waits);
      work_.launch(index, stream);
      if (const auto signal = signals_.find(index); signal != signals_.end()) {
        device_.record(signal->second.event, stream);
        signal->second.serial = ++records_;
      }
    };
    for_each_launch(variant_, first, end, queue_launch, next_loop,
                    [&](const plan::Loop& loop) { end_trip(loop); });
  }

  /// Puts the stream after the start of the stretch, and after the launches.
  CUstream prepare(size_t stream, std::span<const int64_t> waits) {
    for (const int64_t awaited : waits) {
      const Signal& signal = signals_.at(awaited);
      int64_t& seen = seen_[stream][variant_.launches[awaited].stream];
      if (signal.serial <= seen) continue;
      device_.wait(streams_[stream], signal.event);
      seen = signal.serial;
      is_forked_[stream] = true;
    }
    if (!is_forked_[stream]) device_.wait(streams_[stream], owner_.fork_);
    is_forked_[stream] = true;
    return streams_[stream];
  }

  /// A barrier for the loop's own streams. The others go on.
  void end_trip(const plan::Loop& loop) {
    std::set<int64_t> others;
    for (int64_t index = loop.first; index < loop.end; ++index)
      others.insert(variant_.launches[index].stream);
    const int64_t hub = others.extract(others.begin()).value();
    for (const int64_t other : others) follow(hub, other);
    for (const int64_t other : others) follow(other, hub);
  }

  void follow(size_t follower, size_t leader) const {
    device_.record(owner_.join_, streams_[leader]);
    device_.wait(streams_[follower], owner_.join_);
  }

  const Streams& owner_;
  const Device& device_;
  const std::vector<CUstream>& streams_;
  const plan::Variant& variant_;
  const Work& work_;
  std::map<int64_t, Signal> signals_;  ///< By launch.
  int64_t records_ = 0;
  std::vector<bool> is_forked_;
  std::vector<std::vector<int64_t>> seen_;  ///< For each stream, the latest record of each that it waits for.
};

Streams::Streams(Device& device, const plan::Plan& plan)
    : device_(device), streams_(1), fork_(device.create_event()), join_(device.create_event()) {
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants) {
      for (const plan::Launch& launch : variant.launches) {
        while (std::ssize(streams_) <= launch.stream) streams_.push_back(device.create_stream());
      }
      for (const size_t count = awaited_launches(variant).size(); events_.size() < count;)
        events_.push_back(device.create_event());
    }
  }
  streams_.push_back(device.create_stream());
}

void Streams::queue(const plan::Variant& variant, const Stretch& stretch, const Work& work, CUstream origin) {
  streams_[0] = origin;
  Pass(*this, variant, work).run(stretch);
}

}  // namespace gradplan::runtime::cuda
