// Open MPI by its binary interface, in which a handle is the address of an exported object. So the build
// needs no MPI.

#include "runtime/replicas/mpi.h"

#include <dlfcn.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "support/parse_number.h"

namespace gradplan::runtime {
namespace {

using Handle = void*;
using Kind = plan::Collective::Kind;

constexpr uintptr_t kInPlace = 1;
constexpr int kThreadFunneled = 1;
constexpr size_t kMaxErrorString = 256;

int from_environment(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? parse_number<int>(text).value_or(fallback) : fallback;
}

class Library {
 public:
  Library() {
    const char* chosen = std::getenv("GRADPLAN_MPI");
    // Its plug-ins expect to find its symbols.
    handle_ = dlopen(chosen != nullptr && *chosen != 0 ? chosen : "libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);
    if (handle_ == nullptr) user_error("cannot load Open MPI (GRADPLAN_MPI may name it): {}", dlerror());
  }

  Handle operator[](const char* name) const {
    Handle found = dlsym(handle_, name);
    user_check(found != nullptr, "the MPI library has no '{}'; gradplan needs Open MPI 3 or newer", name);
    return found;
  }

  template <class... Args>
  void call(Handle function, Args... args) const {
    const int code = reinterpret_cast<int (*)(Args...)>(function)(args...);
    if (code == 0) return;
    std::array<char, kMaxErrorString> text{};
    int length = 0;
    reinterpret_cast<int (*)(int, char*, int*)>((*this)["MPI_Error_string"])(code, text.data(), &length);
    user_error("lost contact with the other ranks: {}", text.data());
  }

 private:
  void* handle_;
};

bool has_joined = false;

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(const Library& mpi, int rank, int size) : Communicator(rank, size), mpi_(mpi) {}

  void start(const Exchange& exchange) override {
    const auto& [collective, source, target] = exchange;
    user_check(collective.count <= INT_MAX, "MPI cannot exchange {} elements at once", collective.count);
    const int count = static_cast<int>(collective.count);
    Handle type = types_.at(static_cast<size_t>(collective.dtype));
    Handle combiner = combiners_.at(static_cast<size_t>(collective.combiner));
    Handle function = starters_.at(static_cast<size_t>(collective.kind));
    switch (collective.kind) {
      case Kind::all_reduce:
        mpi_.call(function, source_of_reduction(exchange), target, count, type, combiner, world_, &request_);
        break;
      case Kind::broadcast:
        mpi_.call(function, target, count, type, static_cast<int>(collective.root), world_, &request_);
        break;
      case Kind::all_gather:
        mpi_.call(function, source, count, type, target, count, type, world_, &request_);
        break;
      case Kind::reduce_scatter:
        mpi_.call(function, source, target, count, type, combiner, world_, &request_);
        break;
    }
  }

  bool poll() override {
    int is_done = 0;
    mpi_.call(test_, &request_, &is_done, Handle{nullptr});
    return is_done != 0;
  }

 private:
  /// With fewer elements than ranks, Open MPI falls back on a ring that cannot work in place.
  const void* source_of_reduction(const Exchange& exchange) {
    const plan::Collective& collective = exchange.collective;
    if (collective.count >= size()) return reinterpret_cast<const void*>(kInPlace);
    return std::memcpy(few_.data(), exchange.source, collective.count * byte_size(collective.dtype));
  }

  std::vector<uint64_t> few_ = std::vector<uint64_t>(size());
  Library mpi_;
  Handle world_ = mpi_["ompi_mpi_comm_world"];
  Handle test_ = mpi_["MPI_Test"];
  // These three are in the order of their enumerations. No plan combines narrow floats.
  std::array<Handle, 4> starters_{mpi_["MPI_Iallreduce"], mpi_["MPI_Ibcast"], mpi_["MPI_Iallgather"],
                                  mpi_["MPI_Ireduce_scatter_block"]};
  std::array<Handle, 3> combiners_{mpi_["ompi_mpi_op_sum"], mpi_["ompi_mpi_op_max"], mpi_["ompi_mpi_op_min"]};
  std::array<Handle, 6> types_{mpi_["ompi_mpi_float"],   mpi_["ompi_mpi_double"],  nullptr,
                               mpi_["ompi_mpi_int64_t"], mpi_["ompi_mpi_int32_t"], mpi_["ompi_mpi_uint8_t"]};
  Handle request_ = nullptr;
};

}  // namespace

MpiPlace mpi_place() {
  return {from_environment("OMPI_COMM_WORLD_SIZE", 1), from_environment("OMPI_COMM_WORLD_LOCAL_RANK", 0),
          from_environment("OMPI_COMM_WORLD_LOCAL_SIZE", 1)};
}

std::shared_ptr<Communicator> join_mpi() {
  const Library mpi;
  // In place, Open MPI would otherwise reduce along a tree, whose root receives the whole bucket many times.
  setenv("OMPI_MCA_coll_libnbc_iallreduce_algorithm", "rabenseifner", /*replace=*/0);
  Handle world = mpi["ompi_mpi_comm_world"];
  int provided = 0;
  mpi.call(mpi["MPI_Init_thread"], Handle{nullptr}, Handle{nullptr}, kThreadFunneled, &provided);
  has_joined = true;
  mpi.call(mpi["MPI_Comm_set_errhandler"], world, mpi["ompi_mpi_errors_return"]);
  int rank = 0;
  int size = 0;
  mpi.call(mpi["MPI_Comm_rank"], world, &rank);
  mpi.call(mpi["MPI_Comm_size"], world, &size);
  return std::make_shared<MpiCommunicator>(mpi, rank, size);
}

void leave_mpi() {
  if (!std::exchange(has_joined, false)) return;
  const Library mpi;
  mpi.call(mpi["MPI_Finalize"]);
}

}  // namespace gradplan::runtime
