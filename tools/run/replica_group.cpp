#include "tools/run/replica_group.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>

#include "runtime/cpu/cores.h"
#include "runtime/replicas/mpi.h"
#include "support/hash.h"
#include "support/units.h"
#include "tools/run/progress.h"
#include "tools/run/signals.h"

namespace gradplan::run {
namespace {

using Seconds = std::chrono::duration<double>;

/// When a rank dies, mpirun tells the others to stop, and kills them a second later.
constexpr Seconds kSuspectDelay{0.25};

struct Header {
  int64_t wants_to_stop = 0;
  int64_t failure_bytes = 0;
};

std::function<void(Seconds)> explain_delay(int64_t rank) {
  return [rank, has_spoken = false](Seconds waited) mutable {
    if (waited < kSuspectDelay || !stop_requested() || std::exchange(has_spoken, true)) return;
    std::fputs(
        fmt::format("gradplan-run: rank {} was told to stop while it waits for another rank, which may have "
                    "died. The last saved state is intact\n",
                    rank)
            .c_str(),
        stderr);
  };
}

}  // namespace

ReplicaGroup::ReplicaGroup(const plan::Plan& plan, const Arguments& arguments) {
  const int64_t started = runtime::mpi_place().size;
  if (started == 1) return;
  communicator_ = runtime::join_mpi();
  if (arguments.timeout) communicator_->timeout = std::chrono::seconds(*arguments.timeout);
  communicator_->on_delay = explain_delay(rank());
  if (!is_leader()) silence_notes();
  communicator_->expect_same(plan.replicas, "has a plan for another number of replicas than", "");
  if (plan.replicas != started) {
    throw runtime::SharedFailure(
        fmt::format("the plan is for {0}, but mpirun started {1} ranks: compile it with --replicas {1}{2}",
                    counted(plan.replicas, "replica"), started,
                    plan.replicas > 1 ? fmt::format(", or use -np {}", plan.replicas) : ""));
  }
}

int ReplicaGroup::default_threads() const {
  if (!communicator_) return available_cores();
  const auto share =
      static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)) / std::max(runtime::mpi_place().local_size, 1);
  return std::clamp(share, 1, available_cores());
}

int ReplicaGroup::device() const { return communicator_ ? runtime::mpi_place().local_rank : 0; }

void ReplicaGroup::expect_same_run(const std::string& description) const {
  if (!communicator_) return;
  communicator_->expect_same(hash_bytes(std::as_bytes(std::span(description))), "was given another run than",
                             "; every rank needs the same options, data files and saved state");
}

ReplicaGroup::StepStatus ReplicaGroup::gather_step(const StepStatus& own,
                                                   std::span<const std::span<std::byte>> outputs) {
  if (!communicator_) return own;
  Header header{own.wants_to_stop ? 1 : 0, std::ssize(own.failure)};
  const auto header_bytes = std::as_bytes(std::span(&header, 1));
  own_.assign(header_bytes.begin(), header_bytes.end());
  for (const std::span<std::byte> output : outputs) own_.insert(own_.end(), output.begin(), output.end());
  all_.resize(own_.size() * size());
  communicator_->all_gather(own_, all_);

  StepStatus status;
  for (int64_t other = 0; other < size(); ++other) {
    std::memcpy(static_cast<void*>(&header), &all_[other * own_.size()], sizeof header);
    status.wants_to_stop |= header.wants_to_stop != 0;
    if (header.failure_bytes == 0 || !status.failure.empty()) continue;
    status.failure = other == rank() ? own.failure : std::string(header.failure_bytes, ' ');
    communicator_->broadcast(std::as_writable_bytes(std::span(status.failure)), other);
  }
  return status;
}

void ReplicaGroup::copy_outputs_of(int64_t rank, std::span<const std::span<std::byte>> outputs) const {
  if (!communicator_) return;
  const std::byte* next = all_.data() + rank * own_.size() + sizeof(Header);
  for (const std::span<std::byte> output : outputs) {
    std::copy_n(next, output.size(), output.begin());
    next += output.size();
  }
}

}  // namespace gradplan::run
