#include "codegen/cuda/share_launches.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <span>

#include "codegen/kernel/identity.h"

namespace gradplan::codegen::cuda {
namespace {

// A small kernel takes no longer than a few launches.
constexpr int64_t kSmallBytes = int64_t{32} << 20;
constexpr int64_t kSmallFlops = int64_t{1} << 28;
constexpr size_t kMaxParts = 128;
// A launch's parameters may take 4096 bytes.
constexpr size_t kMaxArguments = 384;
// The time that the driver takes over a kernel grows faster than its code.
constexpr int64_t kMaxExprs = 1500;
constexpr int64_t kMaxDistance = 32;
constexpr int64_t kNegligibleBytes = 4 << 10;

/// The kernels that start together.
struct Launch {
  std::vector<Kernel> parts;
  std::map<BufferId, bool> writes;       ///< Has every buffer that they touch.
  std::vector<BufferId> factors;         ///< What the first part multiplies, if it starts with a product.
  std::map<std::string, int64_t> exprs;  ///< How many each distinct part has, by its identity.
  bool is_fence = false;
  bool is_small = true;
  bool can_share = true;
  bool has_product = false;
  /// Only an update waits for one. It belongs on another stream, where it holds up nothing else.
  bool is_weight_gradient = false;

  bool clashes_with(const Launch& other) const {
    if (other.writes.size() < writes.size()) return other.clashes_with(*this);
    return is_fence || other.is_fence || std::ranges::any_of(writes, [&](const auto& own) {
             const auto theirs = other.writes.find(own.first);
             return theirs != other.writes.end() && (own.second || theirs->second);
           });
  }

  int64_t exprs_with(const Launch& rider) const {
    int64_t count = 0;
    for (const auto& [identity, own] : exprs) count += own;
    for (const auto& [identity, own] : rider.exprs) count += exprs.contains(identity) ? 0 : own;
    return count;
  }

  /// A product's registers and shared memory would slow down a large kernel beside it. But products that
  /// share a factor, such as the phases of a strided gradient, fill the GPU better together.
  bool can_take(const Launch& rider) const {
    if (!can_share || !rider.can_share || parts.empty() || rider.parts.empty()) return false;
    if (is_weight_gradient != rider.is_weight_gradient) return false;
    const bool are_siblings = std::ranges::find_first_of(factors, rider.factors) != factors.end() &&
                              parts[0].threads == rider.parts[0].threads;
    const bool suits = are_siblings || (is_small && rider.is_small) || (!has_product && !rider.has_product);
    return suits && parts.size() + rider.parts.size() <= kMaxParts &&
           writes.size() + rider.writes.size() <= kMaxArguments && exprs_with(rider) <= kMaxExprs;
  }
};

/// Moves the updates of single numbers that nothing waits for, such as counters and flags, to the next fence.
/// Each follows the kernels that read its old value, and would keep them from moving down.
void postpone_counters(Program& program) {
  std::vector<Kernel> reversed;
  std::vector<Kernel> postponed;
  size_t fence = 0;
  Launch later;
  const auto flush = [&] {
    reversed.insert(reversed.begin() + static_cast<int64_t>(fence), std::move_iterator(postponed.begin()),
                    std::move_iterator(postponed.end()));
    postponed.clear();
  };
  for (Kernel& kernel : std::views::reverse(program.kernels)) {
    Launch own;
    bool is_counter = kernel.has_code();
    for (const plan::Argument& argument : arguments(program, kernel)) {
      const Buffer& buffer = program.buffers[argument.buffer];
      const bool writes = own.writes[argument.buffer] = argument.access != plan::Access::read;
      is_counter &= buffer.type.elements() == 1 && (!writes || buffer.space == plan::Space::state);
    }
    if (is_counter && !own.clashes_with(later)) {
      postponed.push_back(std::move(kernel));
      continue;
    }
    for (const auto& [buffer, writes] : own.writes) later.writes[buffer] |= writes;
    reversed.push_back(std::move(kernel));
    if (reversed.back().has_code()) continue;
    flush();
    fence = reversed.size();
    later = {};
  }
  flush();
  program.kernels.assign(std::move_iterator(reversed.rbegin()), std::move_iterator(reversed.rend()));
}

class Sharer {
 public:
  Sharer(Program& program, int64_t peak_share) : program_(program), lives_(program.buffers.size()) {
    for (Kernel& kernel : program.kernels) add(std::move(kernel));
    live_bytes_.resize(launches_.size() + 1);
    for (BufferId buffer = 0; buffer < std::ssize(lives_); ++buffer) {
      if (lives_[buffer].low > lives_[buffer].high) continue;
      live_bytes_[lives_[buffer].low] += arena_bytes(buffer);
      live_bytes_[lives_[buffer].high + 1] -= arena_bytes(buffer);
    }
    std::partial_sum(live_bytes_.begin(), live_bytes_.end(), live_bytes_.begin());
    limit_ = std::ranges::max(live_bytes_);
    limit_ += std::max(limit_ / peak_share, kNegligibleBytes);
  }

  void run() {
    for (int64_t at = 0; at < std::ssize(launches_); ++at) {
      if (!rise(at)) gather(at);
    }
    program_.kernels.clear();
    for (Launch& launch : launches_) {
      if (!launch.parts.empty()) program_.kernels.push_back(as_kernel(std::move(launch.parts)));
    }
  }

 private:
  struct Life {
    int64_t low = INT64_MAX;
    int64_t high = kNone;
  };

  void add(Kernel kernel) {
    Launch& launch = launches_.emplace_back();
    int64_t bytes = 0;
    for (const plan::Argument& argument : launch_arguments(program_, kernel)) {
      launch.writes[argument.buffer] |= argument.access != plan::Access::read;
      bytes = std::min(bytes + program_.buffers[argument.buffer].bytes(), kMaxCount);
      Life& life = lives_[argument.buffer];
      life = {std::min(life.low, std::ssize(launches_) - 1), std::ssize(launches_) - 1};
    }
    for (const Stage& stage : kernel.stages) {
      launch.can_share &= !stage.is<LoopMark>() && !stage.is<Attention>();
      launch.is_weight_gradient |= stage.is_weight_gradient;
      launch.has_product |= stage.block_product() != nullptr;
      launch.is_small &= bytes <= kSmallBytes && flops(stage) <= kSmallFlops;
    }
    for (const Access& access : accesses(kernel.stages[0])) {
      if (kernel.stages[0].block_product() != nullptr && !access.writes)
        launch.factors.push_back(access.buffer);
    }
    launch.is_fence = !kernel.has_code();
    launch.can_share &=
        kernel.has_code() && !kernel.library && kernel.tiles() <= INT32_MAX / static_cast<int64_t>(kMaxParts);
    if (launch.can_share) {
      int64_t& exprs = launch.exprs[code_identity(program_, kernel)];
      for (const Stage& stage : kernel.stages) exprs += std::ssize(stage.closure().exprs);
    }
    launch.parts.push_back(std::move(kernel));
  }

  int64_t arena_bytes(BufferId id) const {
    const Buffer& buffer = program_.buffers[id];
    // The cap keeps sums from overflowing. A plan with such a buffer is refused later.
    return buffer.space == plan::Space::arena ? std::min(buffer.bytes(), kMaxElements) : 0;
  }

  /// Moves a launch into an earlier one. Of consecutive launches that could take it, it prefers the earliest,
  /// which leaves the most room for its dependents to move up too.
  bool rise(int64_t from) {
    ir::Ints row;
    const auto joins_row = [&] {
      return std::ranges::any_of(std::views::reverse(row), [&](int64_t to) { return move(from, to); });
    };
    int64_t passed = 0;
    for (int64_t to = from - 1;
         to >= 0 && passed < kMaxDistance && !launches_[to].clashes_with(launches_[from]); --to) {
      if (launches_[to].parts.empty()) continue;
      ++passed;
      if (launches_[to].can_take(launches_[from])) {
        row.push_back(to);
        continue;
      }
      if (joins_row()) return true;
      row.clear();
    }
    return joins_row();
  }

  /// Moves into a launch the earlier ones that nothing has needed since.
  void gather(int64_t to) {
    for (int64_t from = to - 1; from >= std::max<int64_t>(to - kMaxDistance, 0) && !launches_[from].is_fence;
         --from) {
      const Launch& rider = launches_[from];
      if (!launches_[to].can_take(rider)) continue;
      const auto passed = std::span(launches_).subspan(from + 1, to - from);
      if (std::ranges::none_of(passed, [&](const Launch& launch) { return launch.clashes_with(rider); }))
        move(from, to);
    }
  }

  bool move(int64_t from, int64_t to) {
    Launch& host = launches_[to];
    Launch& rider = launches_[from];
    if (!host.can_take(rider)) return false;
    const int64_t first = std::min(from, to);
    ir::Ints live(live_bytes_.begin() + first, live_bytes_.begin() + std::max(from, to) + 1);
    for (const auto& [buffer, is_written] : rider.writes) {
      const Life life = lives_[buffer];
      for (int64_t at = to; at < life.low; ++at) live[at - first] += arena_bytes(buffer);
      for (int64_t at = to; at > life.high; --at) live[at - first] += arena_bytes(buffer);
    }
    if (std::ranges::max(live) > limit_) return false;
    std::ranges::copy(live, live_bytes_.begin() + first);
    for (const auto& [buffer, is_written] : rider.writes) {
      lives_[buffer] = {std::min(lives_[buffer].low, to), std::max(lives_[buffer].high, to)};
      host.writes[buffer] |= is_written;
    }
    host.exprs.merge(rider.exprs);
    host.has_product |= rider.has_product;
    host.is_small &= rider.is_small;
    std::ranges::move(rider.parts, std::back_inserter(host.parts));
    rider = {};
    return true;
  }

  static Kernel as_kernel(std::vector<Kernel> parts) {
    if (parts.size() == 1) return std::move(parts[0]);
    // Parts with few tiles go first, so that they end while the others keep the GPU busy.
    std::ranges::stable_sort(parts, {}, &Kernel::tiles);
    Kernel kernel;
    for (const Kernel& part : parts) {
      kernel.stages.insert(kernel.stages.end(), part.stages.begin(), part.stages.end());
      kernel.threads = std::max(kernel.threads, part.threads);
    }
    kernel.parts = std::move(parts);
    return kernel;
  }

  Program& program_;
  std::vector<Launch> launches_;  ///< One that has moved leaves an empty one.
  std::vector<Life> lives_;
  ir::Ints live_bytes_;  ///< During each launch.
  int64_t limit_ = 0;
};

}  // namespace

void share_launches(Program& program, int64_t peak_share) {
  postpone_counters(program);
  Sharer(program, peak_share).run();
}

}  // namespace gradplan::codegen::cuda
