// NCCL by its binary interface, since not every toolkit has its header.

#include "runtime/cuda/nccl.h"

#include <array>
#include <mutex>
#include <utility>

#include "runtime/cuda/shared_library.h"

namespace gradplan::runtime::cuda {
namespace {

using UniqueId = std::array<std::byte, 128>;

// NCCL's numbers, in the order of our enumerations. No plan combines narrow floats.
constexpr std::array kTypes{7, 8, 9, 4, 2, 1};
constexpr std::array kCombiners{0, 2, 3};

}  // namespace

struct Nccl::Library {
  Library() {
    const SharedLibrary library("GRADPLAN_NCCL", {"libnccl.so.2"});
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
    find("ncclCommDestroy", destroy);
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
  int (*destroy)(void*) = nullptr;
  // The source, the target, the count and the type; then the combiner or the root.
  int (*all_reduce)(const void*, void*, size_t, int, int, void*, CUstream) = nullptr;
  int (*broadcast)(const void*, void*, size_t, int, int, void*, CUstream) = nullptr;
  int (*all_gather)(const void*, void*, size_t, int, void*, CUstream) = nullptr;
  int (*reduce_scatter)(const void*, void*, size_t, int, int, void*, CUstream) = nullptr;
};

// The ranks do not make and drop their engines at the same moments, so it lasts as long as any engine of the
// communicator.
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
    : host_(std::move(host)), ordinal_(device), device_(device), library_(std::make_unique<Library>()) {
  const Device::Scope scope(device_);
  UniqueId id{};
  if (host_->rank() == 0) check(library_->get_unique_id(&id), "start");
  host_->broadcast(id, 0);
  check(library_->init_rank(&communicator_, static_cast<int>(host_->size()), id,
                            static_cast<int>(host_->rank())),
        "join the GPUs (each rank needs one of its own)");
}

Nccl::~Nccl() {
  const Device::Scope scope(device_);
  if (communicator_ != nullptr) library_->destroy(communicator_);
}

void Nccl::check(int result, std::string_view action) const {
  if (result != 0)
    user_error("NCCL cannot {} on rank {}: {}", action, host_->rank(), library_->error_string(result));
}

void Nccl::queue(const Exchange& exchange, CUstream stream) const {
  user_check(communicator_ != nullptr, "rank {} has lost contact with the other GPUs", host_->rank());
  const auto& [collective, source, target] = exchange;
  const auto count = static_cast<size_t>(collective.count);
  const int type = kTypes.at(static_cast<size_t>(collective.dtype));
  const int combiner = kCombiners.at(static_cast<size_t>(collective.combiner));
  const auto root = static_cast<int>(collective.root);
  int result = 0;
  switch (collective.kind) {
    using enum plan::Collective::Kind;
    case all_reduce:
      result = library_->all_reduce(source, target, count, type, combiner, communicator_, stream);
      break;
    case broadcast:
      result = library_->broadcast(source, target, count, type, root, communicator_, stream);
      break;
    case all_gather: result = library_->all_gather(source, target, count, type, communicator_, stream); break;
    case reduce_scatter:
      result = library_->reduce_scatter(source, target, count, type, combiner, communicator_, stream);
      break;
  }
  check(result, "queue a collective");
}

void Nccl::wait(CUevent event) {
  user_check(communicator_ != nullptr, "rank {} has lost contact with the other GPUs", host_->rank());
  try {
    host_->await([&] {
      const CUresult state = device_.driver().event_query(event);
      int failure = 0;
      check(library_->async_error(communicator_, &failure), "report its state");
      check(failure, "reach the other GPUs");
      if (state != CUDA_ERROR_NOT_READY) device_.driver().check(state, "finish the GPU's work");
      return state == CUDA_SUCCESS;
    });
  } catch (const UserError&) {
    library_->abort(std::exchange(communicator_, nullptr));
    throw;
  }
}

}  // namespace gradplan::runtime::cuda
