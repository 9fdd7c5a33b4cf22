// NCCL for one process on each simulated GPU. A collective is work on its stream, which meets the other ranks
// when it runs.

#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "simulator/driver/driver.h"
#include "simulator/nccl/clique.h"

using namespace gradplan::simulator;

namespace {

using Bytes = std::vector<std::byte>;

struct Member {
  Context* context = nullptr;
  int rank = 0;
  int size = 0;
  std::unique_ptr<Clique> clique;  ///< Null once it is destroyed or aborted.
  uint64_t calls = 0;
  uint64_t unfinished = 0;  ///< Of those outside any graph.
  ncclResult_t failure = ncclSuccess;
};

// Never destroyed, like the driver.
Handles<ncclComm_t, std::shared_ptr<Member>>& members() {
  static auto* handles = new Handles<ncclComm_t, std::shared_ptr<Member>>("NCCL communicator");
  return *handles;
}

ncclResult_t library_call(const char* name, const std::function<void()>& body) noexcept {
  bool is_lost = false;
  const CUresult result = api_call(name, [&] {
    try {
      body();
    } catch (const Clique::Lost&) {
      is_lost = true;
    }
  });
  if (is_lost) return ncclRemoteError;
  return result == CUDA_SUCCESS               ? ncclSuccess
         : result == CUDA_ERROR_INVALID_VALUE ? ncclInvalidUsage
                                              : ncclUnhandledCudaError;
}

template <class Visit>
auto with_type(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclUint8: return visit(uint8_t{});
    case ncclInt32: return visit(int32_t{});
    case ncclInt64: return visit(int64_t{});
    case ncclFloat32: return visit(float{});
    case ncclFloat64: return visit(double{});
    default:
      throw Misuse(CUDA_ERROR_INVALID_VALUE,
                   fmt::format("the type {} is not simulated", static_cast<int>(type)));
  }
}

template <class T>
T combine(T a, T b, ncclRedOp_t op) {
  if (op != ncclSum) return op == ncclMax ? std::max(a, b) : std::min(a, b);
  if constexpr (std::is_integral_v<T>)
    return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  return a + b;
}

Bytes reduced(const std::vector<Bytes>& all, ncclDataType_t type, ncclRedOp_t op) {
  return with_type(type, [&]<class T>(T) {
    Bytes total = all[0];
    for (const Bytes& other : std::span(all).subspan(1)) {
      for (size_t at = 0; at < total.size(); at += sizeof(T)) {
        T a;
        T b;
        std::memcpy(&a, &total[at], sizeof(T));
        std::memcpy(&b, &other[at], sizeof(T));
        a = combine(a, b, op);
        std::memcpy(&total[at], &a, sizeof(T));
      }
    }
    return total;
  });
}

struct Collective {
  const char* name;
  const void* source;
  void* target;
  size_t count;
  ncclDataType_t type;
  std::string detail;             ///< What else the ranks must agree on.
  bool has_many_sources = false;  ///< The source has a part for each rank.
  bool has_many_targets = false;
  std::function<Bytes(const std::vector<Bytes>& all, int rank)> result;
};

void run(Member& member, const Collective& collective, const std::string& description, const Touch& source,
         const Touch& target) {
  if (member.failure != ncclSuccess) return;
  if (!member.clique) fault(FaultKind::api_misuse, "{} runs after its communicator has gone", description);
  Bytes own(source.bytes);
  Region& region = *source.place.region;
  region.read(source.place.offset, own);
  // In place, bytes that nothing wrote stay so. A bucket has such gaps.
  std::vector<uint64_t> unwritten;
  for (uint64_t at = source.place.offset;
       collective.source == collective.target && at < source.place.offset + source.bytes; ++at) {
    if (!region.is_initialised<uint8_t>(at)) unwritten.push_back(at);
  }
  try {
    target.place.region->write(target.place.offset,
                               collective.result(member.clique->meet(description, own), member.rank));
    for (const uint64_t at : unwritten) region.poison(at, 1);
  } catch (const Clique::Lost&) {
    if (!member.context->scheduler.is_polling())
      fault(FaultKind::api_misuse, "deadlock: the host blocks on {}, which never ends since a rank is lost",
            description);
    member.failure = ncclRemoteError;
    target.place.region->write(target.place.offset, Bytes(target.bytes));
  }
}

ncclResult_t queue(const Collective& collective, ncclComm_t handle, cudaStream_t stream) {
  return library_call(collective.name, [&] {
    Driver::instance().check_sticky_error();
    Context& context = Driver::instance().current_context();
    const std::shared_ptr<Member> member = members()[handle];
    require(member->context == &context, "the communicator is for another device");
    require(member->failure == ncclSuccess, "the communicator has failed, and can only be aborted");
    require(collective.count > 0, "the count is zero");
    const uint64_t size = with_type(collective.type, [](auto element) { return sizeof element; });
    const auto touch = [&](const void* pointer, bool is_many, auto access, const char* what) {
      const auto address = std::bit_cast<uint64_t>(pointer);
      const uint64_t bytes = collective.count * size * (is_many ? member->size : 1);
      require(address % size == 0, "{} is not aligned to its elements", what);
      return access(context.memory.locate(address, bytes, what), bytes);
    };
    const Touch source = touch(collective.source, collective.has_many_sources, reading, "the source");
    const Touch target = touch(collective.target, collective.has_many_targets, writing, "the target");
    const bool is_apart = source.place.region != target.place.region ||
                          source.place.offset >= target.place.offset + target.bytes ||
                          target.place.offset >= source.place.offset + source.bytes;
    require(is_apart || (collective.source == collective.target && source.bytes == target.bytes),
            "the source and the target overlap");

    const bool is_captured = context.capture_of(stream) != nullptr;
    const std::string description = fmt::format(
        "call {}, {} of {} elements of type {}{}{}", ++member->calls, collective.name, collective.count,
        static_cast<int>(collective.type), collective.detail, is_captured ? " in a graph" : "");
    const auto work = [=] {
      member->unfinished -= is_captured ? 0 : 1;
      run(*member, collective, description, source, target);
    };
    context.enqueue(stream, work,
                    {.name = collective.name, .touches = {source, target}, .library = member.get()});
    member->unfinished += is_captured ? 0 : 1;
  });
}

/// NCCL would wait for them to be destroyed, without limit.
void require_no_graphs(Member& member) {
  const auto holds_collective = [&](const Graph& graph) {
    return std::ranges::any_of(graph.nodes,
                               [&](const Node& node) { return node.footprint.library == &member; });
  };
  int64_t count = 0;
  for (const auto& [handle, graph] : member.context->graphs.all()) count += holds_collective(graph) ? 1 : 0;
  for (const auto& [handle, instance] : member.context->graph_instances.all())
    count += holds_collective(instance.graph) ? 1 : 0;
  require(count == 0, "deadlock: {} of the graphs that captured its collectives still exist", count);
}

std::string describe(ncclRedOp_t op) { return fmt::format(" with operation {}", static_cast<int>(op)); }

bool is_simulated(ncclRedOp_t op) { return op == ncclSum || op == ncclMax || op == ncclMin; }

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSuccess       ? "no error"
         : result == ncclRemoteError ? "remote process exited or there was a network error"
                                     : "invalid usage";
}

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return library_call(__func__, [&] {
    const std::string folder = Clique::make_folder();
    require(folder.size() < sizeof id->internal, "the path of the temporary folder is too long");
    dereference(id) = {};
    std::ranges::copy(folder, id->internal);
  });
}

// NOLINTNEXTLINE(readability-identifier-naming): the header names the parameters
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return library_call(__func__, [&] {
    Context& context = Driver::instance().current_context();
    require(rank >= 0 && rank < nranks, "there is no rank {} among {}", rank, nranks);
    auto clique = std::make_unique<Clique>(
        std::string(commId.internal, strnlen(commId.internal, sizeof commId.internal)), rank, nranks);
    const std::vector<Bytes> devices =
        clique->meet("ncclCommInitRank", std::as_bytes(std::span(&context.device, 1)));
    require(std::ranges::count(devices, devices[rank]) == 1, "two ranks have device {}", context.device);
    dereference(comm) = members().add(std::make_shared<Member>(&context, rank, nranks, std::move(clique)));
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* failure) {
  return library_call(__func__, [&] { dereference(failure) = members()[handle]->failure; });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return library_call(__func__, [&] {
    require_no_graphs(*members()[handle]);
    members()[handle]->failure = ncclRemoteError;
    members()[handle]->clique.reset();
    members().remove(handle);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return library_call(__func__, [&] {
    Member& member = *members()[handle];
    require(member.failure == ncclSuccess, "the communicator has failed, and can only be aborted");
    require(member.unfinished == 0, "{} of its collectives have not run", member.unfinished);
    require_no_graphs(member);
    std::exchange(member.clique, nullptr)->meet("ncclCommDestroy", {});
    members().remove(handle);
  });
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (!is_simulated(op)) return ncclInvalidArgument;
  return queue({__func__, sendbuff, recvbuff, count, datatype, describe(op), false, false,
                [=](const std::vector<Bytes>& all, int) { return reduced(all, datatype, op); }},
               comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  const auto result = [=](const std::vector<Bytes>& all, int) {
    require(root >= 0 && root < std::ssize(all), "there is no rank {} to broadcast from", root);
    return all[root];
  };
  return queue({__func__, sendbuff, recvbuff, count, datatype, fmt::format(" from rank {}", root), false,
                false, result},
               comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  const auto result = [](const std::vector<Bytes>& all, int) {
    Bytes joined;
    for (const Bytes& part : all) joined.insert(joined.end(), part.begin(), part.end());
    return joined;
  };
  return queue({__func__, sendbuff, recvbuff, sendcount, datatype, "", false, true, result}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  if (!is_simulated(op)) return ncclInvalidArgument;
  const auto result = [=](const std::vector<Bytes>& all, int rank) {
    const Bytes total = reduced(all, datatype, op);
    const int64_t part = std::ssize(total) / std::ssize(all);
    return Bytes(total.begin() + rank * part, total.begin() + (rank + 1) * part);
  };
  return queue({__func__, sendbuff, recvbuff, recvcount, datatype, describe(op), true, false, result}, comm,
               stream);
}
