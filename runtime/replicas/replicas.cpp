#include "runtime/replicas/replicas.h"

#include <algorithm>
#include <array>

#include "plan/collectives.h"
#include "runtime/replicas/fingerprint.h"
#include "runtime/state_transfer.h"
#include "support/hash.h"
#include "support/units.h"

namespace gradplan::runtime {
namespace {

constexpr int64_t kPieceBytes = int64_t{1} << 20;

uint64_t mixed(uint64_t hash, std::span<const size_t> numbers) {
  return hash_bytes(std::as_bytes(numbers), hash);
}

}  // namespace

Replicas::Replicas(const plan::Plan& plan, const Options& options)
    : plan_(plan), communicator_(options.communicator) {
  if (communicator_ && communicator_->size() != plan.replicas) {
    throw SharedFailure(fmt::format("the plan is for {}, but it was started on {}",
                                    counted(plan.replicas, "replica"),
                                    counted(communicator_->size(), "rank")));
  }
  if (communicator_) fingerprint_ = plan_fingerprint(plan);
  for (const plan::Entry& entry : plan.entries) {
    auto& fingerprints = call_fingerprints_.emplace_back(entry.variants.size());
    for (size_t index = 0; index < fingerprints.size(); ++index) {
      if (!plan::has_collectives(entry.variants[index]) || (communicator_ && options.allows_other_plans))
        continue;
      fingerprints[index] = mixed(fingerprint_, std::array{call_fingerprints_.size(), index});
    }
  }
}

Communicator& Replicas::others(std::string_view need) const {
  user_check(communicator_ != nullptr, "{} needs all {} replicas of the plan, and this process is alone",
             need, plan_.replicas);
  return *communicator_;
}

void Replicas::meet(size_t entry, size_t variant) {
  if (const std::optional<uint64_t>& fingerprint = call_fingerprints_[entry][variant]) {
    others("this step")
        .expect_same(*fingerprint, "is about to run another plan than",
                     "; every rank must take the same step, on the same shapes");
  }
}

void Replicas::share(Executor& executor, std::span<const size_t> slots) {
  Communicator& communicator = others("sharing state");
  communicator.expect_same(mixed(fingerprint_, slots), "has another plan than",
                           "; every rank needs the same model, shapes and options");
  std::vector<std::byte> copy;
  for (const size_t index : slots) {
    const plan::StateSlot& slot = plan_.state.at(index);
    if (slot.variable.is_sharded() || slot.variable.role == StateRole::seed) continue;
    if (rank() == 0) {
      read_slot(executor, index, slot, [&](std::span<const std::byte> piece) {
        copy.assign(piece.begin(), piece.end());
        communicator.broadcast(copy, 0);
      });
    } else {
      write_slot(executor, index, slot,
                 [&](int64_t, std::span<std::byte> piece) { communicator.broadcast(piece, 0); });
    }
  }
}

void Replicas::read(Executor& executor, size_t slot, const ByteSink& sink) {
  const StateVariable& variable = plan_.state[slot].variable;
  if (!variable.is_sharded()) {
    read_slot(executor, slot, plan_.state[slot], sink);
    return;
  }
  Communicator& communicator = others("reading sharded state");
  const int64_t part = variable.type.bytes();
  const int64_t whole = variable.whole_type().bytes();
  std::vector<std::byte> piece;
  for (int64_t done = 0; done < whole; done += std::ssize(piece)) {
    piece.resize(std::min({kPieceBytes, part - done % part, whole - done}));
    if (done / part == rank()) executor.read_state(slot, done % part, piece);
    communicator.broadcast(piece, done / part);
    sink(piece);
  }
}

void Replicas::write(Executor& executor, size_t slot, const io::ElementSource& source) const {
  const StateVariable& variable = plan_.state[slot].variable;
  if (!variable.is_sharded()) {
    write_slot(executor, slot, plan_.state[slot], source);
    return;
  }
  write_slot(executor, slot, plan_.state[slot], [&](int64_t first, std::span<std::byte> piece) {
    first += rank() * variable.type.elements();
    const int64_t left = (element_count(variable.whole_shape) - first) * byte_size(variable.type.dtype);
    std::ranges::fill(piece, std::byte{0});
    if (left > 0) source(first, piece.first(std::min(left, std::ssize(piece))));
  });
}

uint64_t Replicas::own_seed(uint64_t seed) const {
  return rank() == 0 ? seed : mixed(seed, std::array{static_cast<size_t>(rank())});
}

void report_failure(const plan::Plan& plan, const plan::Variant& variant, plan::Status status,
                    std::optional<int64_t> own_rank) {
  if (!plan::has_collectives(variant)) throw DataError(variant, status);
  const int64_t rank = status.position % plan.replicas;
  status.position /= plan.replicas;
  if (own_rank && rank != *own_rank) throw DataError(status, rank);
  throw DataError(variant, status, rank);
}

}  // namespace gradplan::runtime
