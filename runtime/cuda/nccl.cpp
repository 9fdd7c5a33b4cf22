// NCCL by its binary interface, since not every toolkit has its header.

#include "runtime/cuda/nccl.h"

#include <algorithm>
#include <array>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "runtime/cuda/shared_library.h"
#include "support/hash.h"

namespace gradplan::runtime::cuda {
namespace {

using UniqueId = std::array<std::byte, 128>;

// NCCL's numbers, in the order of our enumerations. No plan combines narrow floats.
constexpr std::array kTypes{7, 8, 9, 4, 2, 1};
constexpr std::array kCombiners{0, 2, 3};

// Long enough for an abort that can end to do so, before the process frees its memory or exits.
constexpr std::chrono::seconds kAbortTime{5};

struct Library {
  Library() {
    const SharedLibrary library(places_of_nccl());
    user_check(library.is_open(), "replicas on GPUs need NCCL (GRADPLAN_NCCL may name it): {}",
               library.error());
    const auto find = [&](const char* name, auto& function) {
      user_check(library.find(name, function), "the NCCL library has no {}", name);
    };
    find("ncclGetErrorString", error_string);
    find("ncclGetUniqueId", get_unique_id);
    find("ncclCommInitRank", init_rank);
    find("ncclCommGetAsyncError", async_error);
    find("ncclCommAbort", abort);
    find("ncclAllReduce", all_reduce);
    find("ncclBroadcast", broadcast);
    find("ncclAllGather", all_gather);
    find("ncclReduceScatter", reduce_scatter);
  }

  const char* (*error_string)(int) = nullptr;
  int (*get_unique_id)(UniqueId*) = nullptr;
  int (*init_rank)(void**, int, UniqueId, int) = nullptr;
  int (*async_error)(void*, int*) = nullptr;
  int (*abort)(void*) = nullptr;
  // The source, the target, the count and the type; then the combiner or the root.
  int (*all_reduce)(const void*, void*, size_t, int, int, void*, CUstream) = nullptr;
  int (*broadcast)(const void*, void*, size_t, int, int, void*, CUstream) = nullptr;
  int (*all_gather)(const void*, void*, size_t, int, void*, CUstream) = nullptr;
  int (*reduce_scatter)(const void*, void*, size_t, int, int, void*, CUstream) = nullptr;
};

}  // namespace

/// One of NCCL's communicators.
struct Nccl::Link {
  explicit Link(int gpu) : ordinal(gpu), device(gpu) {}

  int ordinal;
  Device device;  ///< Keeps the context alive.
  Library library;
  void* communicator = nullptr;
  uint64_t name = 0;  ///< The same on all of its ranks.
  int64_t rank = 0;
  int64_t size = 0;
};

namespace {

/// The links that no loaded plan uses. They are never destroyed: the end of the process frees them.
class IdleLinks {
 public:
  static IdleLinks& instance() {
    static auto* links = new IdleLinks;
    return *links;
  }

  void add(std::unique_ptr<Nccl::Link> link) {
    const std::scoped_lock lock(mutex_);
    const uint64_t name = link->name;
    links_.emplace(name, std::move(link));
  }

  /// One that all of the ranks have idle, or null. They must call this together.
  std::unique_ptr<Nccl::Link> take(Communicator& host, int ordinal) {
    std::unique_ptr<Nccl::Link> link = first_for(host, ordinal);
    const uint64_t name = link ? link->name : 0;
    if (std::ranges::count(host.all_gather(name), name) == host.size()) return link;
    if (link) add(std::move(link));
    return nullptr;
  }

 private:
  std::unique_ptr<Nccl::Link> first_for(const Communicator& host, int ordinal) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(links_, [&](const auto& entry) {
      const Nccl::Link& link = *entry.second;
      return link.ordinal == ordinal && link.rank == host.rank() && link.size == host.size();
    });
    return found != links_.end() ? std::move(links_.extract(found).mapped()) : nullptr;
  }

  std::mutex mutex_;
  std::multimap<uint64_t, std::unique_ptr<Nccl::Link>> links_;  ///< By name, so every rank has one order.
};

}  // namespace

// The ranks load and drop plans at different moments, so all of a communicator's plans share one Nccl.
std::shared_ptr<Nccl> Nccl::of(const std::shared_ptr<Communicator>& host, int device) {
  static std::mutex mutex;
  static std::vector<std::weak_ptr<Nccl>> known;
  std::unique_lock lock(mutex);
  std::erase_if(known, [](const auto& each) { return each.expired(); });
  for (const std::weak_ptr<Nccl>& each : known) {
    std::shared_ptr<Nccl> found = each.lock();
    if (!found || found->host_ != host) continue;
    user_check(found->ordinal_ == device, "a replica cannot move from GPU {} to GPU {}", found->ordinal_,
               device);
    return found;
  }
  lock.unlock();
  auto made = std::make_shared<Nccl>(host, device);
  lock.lock();
  known.push_back(made);
  return made;
}

Nccl::Nccl(std::shared_ptr<Communicator> host, int device)
    : host_(std::move(host)), ordinal_(device), link_(IdleLinks::instance().take(*host_, device)) {
  if (!link_) join();
}

Nccl::~Nccl() {
  if (link_) IdleLinks::instance().add(std::move(link_));
}

void Nccl::join() {
  link_ = std::make_unique<Link>(ordinal_);
  const Device::Scope scope(link_->device);
  UniqueId id{};
  if (host_->rank() == 0) check(link_->library.get_unique_id(&id), "start");
  host_->broadcast(id, 0);
  link_->name = hash_bytes(id);
  link_->rank = host_->rank();
  link_->size = host_->size();
  check(link_->library.init_rank(&link_->communicator, static_cast<int>(link_->size), id,
                                 static_cast<int>(link_->rank)),
        "join the GPUs (each rank needs one of its own)");
}

// An abort stops the collectives at once, but may then wait for the other ranks of the machine to abort too.
// One of them may be the rank that is stuck.
void Nccl::abort() {
  for (const auto& each : replays_) {
    if (const auto replay = each.lock()) (*replay).reset();
  }
  std::packaged_task<void()> task([link = std::move(link_)] {
    const Device::Scope scope(link->device);
    link->library.abort(link->communicator);
  });
  const std::future<void> end = task.get_future();
  std::thread(std::move(task)).detach();
  end.wait_for(kAbortTime);
}

void Nccl::check(int result, std::string_view action) const {
  if (result != 0)
    user_error("NCCL cannot {} on rank {}: {}", action, host_->rank(), link_->library.error_string(result));
}

void Nccl::require_contact() const {
  user_check(link_ != nullptr, "rank {} has lost contact with the other GPUs", host_->rank());
}

void Nccl::will_drop(std::weak_ptr<std::optional<Replay>> replay) {
  std::erase_if(replays_, [](const auto& each) { return each.expired(); });
  replays_.push_back(std::move(replay));
}

void Nccl::queue(const Exchange& exchange, CUstream stream) const {
  require_contact();
  const Library& library = link_->library;
  void* communicator = link_->communicator;
  const auto& [collective, source, target] = exchange;
  const auto count = static_cast<size_t>(collective.count);
  const int type = kTypes.at(static_cast<size_t>(collective.dtype));
  const int combiner = kCombiners.at(static_cast<size_t>(collective.combiner));
  const auto root = static_cast<int>(collective.root);
  int result = 0;
  switch (collective.kind) {
    using enum plan::Collective::Kind;
    case all_reduce:
      result = library.all_reduce(source, target, count, type, combiner, communicator, stream);
      break;
    case broadcast:
      result = library.broadcast(source, target, count, type, root, communicator, stream);
      break;
    case all_gather: result = library.all_gather(source, target, count, type, communicator, stream); break;
    case reduce_scatter:
      result = library.reduce_scatter(source, target, count, type, combiner, communicator, stream);
      break;
  }
  check(result, "queue a collective");
}

void Nccl::wait(CUevent event) {
  require_contact();
  try {
    const Driver& driver = link_->device.driver();
    host_->await([&] {
      const CUresult state = driver.event_query(event);
      int failure = 0;
      check(link_->library.async_error(link_->communicator, &failure), "report its state");
      check(failure, "reach the other GPUs");
      if (state != CUDA_ERROR_NOT_READY) driver.check(state, "finish the GPU's work");
      return state == CUDA_SUCCESS;
    });
  } catch (const UserError&) {
    abort();
    throw;
  }
}

}  // namespace gradplan::runtime::cuda
