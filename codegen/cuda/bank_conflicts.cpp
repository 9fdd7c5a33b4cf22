#include "codegen/cuda/bank_conflicts.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "codegen/cuda/machine.h"
#include "codegen/cuda/thread_map.h"
#include "codegen/cuda/warp_cost.h"
#include "ir/axes.h"

namespace gradplan::codegen::cuda {
namespace {

// A conflict costs more than its extra pass: the warp stalls, and so does whatever queues behind it.
constexpr double kConflictPenalty = 3;

/// Each dimension's step clears the dimensions inside it, and then perhaps moves on to a chosen bank.
struct Layout {
  ir::Ints order;       ///< The dimensions of more than one position, from the innermost.
  int64_t spacing = 1;  ///< The step of the innermost. Narrow elements can have a bank each.
  struct Padding {
    int64_t period = 1;
    int64_t residue = 0;
  };
  std::map<int64_t, Padding> paddings;  ///< By dimension.

  ir::Ints strides(const Shape& shape) const {
    ir::Ints strides(shape.size());
    int64_t stride = spacing;
    for (const int64_t dimension : order) {
      if (const auto found = paddings.find(dimension); found != paddings.end())
        stride = round_up(stride - found->second.residue, found->second.period) + found->second.residue;
      strides[dimension] = stride;
      stride *= shape[dimension];
    }
    // A dimension of one position still moves with the tile, which counts when accesses are weighed.
    std::ranges::replace(strides, 0, stride);
    return strides;
  }
};

/// Tries the order in which each user's threads walk the buffer, and pads one dimension at a time.
class LayoutSearch {
 public:
  LayoutSearch(Program& program, const Kernel& kernel, BufferId buffer,
               const std::vector<const Stage*>& users, int64_t max_bytes)
      : program_(program), kernel_(kernel), id_(buffer), users_(users), max_bytes_(max_bytes) {}

  void run() {
    ir::Ints best = buffer().strides;
    double least = cost_with(best);
    if (is_clear_) return;
    const int64_t per_bank = std::max<int64_t>(kBankBytes / byte_size(buffer().type.dtype), 1);
    for (const ir::Ints& order : walked_orders()) {
      for (const int64_t spacing : std::set<int64_t>{1, per_bank}) {
        Layout layout{order, spacing};
        if (const double cost = pad(layout); cost < least) {
          least = cost;
          best = layout.strides(buffer().type.shape);
        }
      }
    }
    buffer().strides = best;
  }

 private:
  Buffer& buffer() { return program_.buffers[id_]; }

  double cost_with(ir::Ints strides) {
    buffer().strides = std::move(strides);
    is_clear_ = buffer().bytes() <= max_bytes_;
    if (!is_clear_) return std::numeric_limits<double>::infinity();
    double total = 0;
    for (const Stage* stage : users_) {
      const WarpCost cost = warp_cost(program_, kernel_, *stage);
      total += cost.passes + kConflictPenalty * cost.conflicts;
      is_clear_ &= cost.conflicts == 0;
    }
    return total;
  }

  double pad(Layout& layout) {
    const Shape shape = buffer().type.shape;
    const int64_t row = kBanks * kBankBytes / byte_size(buffer().type.dtype);
    double least = cost_with(layout.strides(shape));
    for (const int64_t dimension : layout.order | std::views::drop(1)) {
      for (int64_t residue = 1; residue < row; residue *= 2) {
        // An odd multiple of the residue is often enough, and takes less room.
        for (const int64_t period : std::set{2 * residue, row}) {
          if (is_clear_) return least;
          Layout padded = layout;
          padded.paddings[dimension] = {period, residue};
          if (const double cost = cost_with(padded.strides(shape)); cost < least) {
            least = cost;
            layout = padded;
          } else {
            is_clear_ = false;
          }
        }
      }
    }
    return least;
  }

  std::set<ir::Ints> walked_orders() {
    ir::Ints dimensions = ir::axis_range(0, buffer().type.rank());
    std::erase_if(dimensions, [&](int64_t dimension) { return buffer().type.shape[dimension] == 1; });
    std::ranges::stable_sort(dimensions, {}, [&](int64_t dimension) { return buffer().strides[dimension]; });
    std::set<ir::Ints> orders{dimensions};
    for (const Stage* stage : users_) {
      const Index leader = leading_access(*stage, traffic_of(program_, *stage)).address;
      for (const Access& access : accesses(*stage)) {
        if (access.buffer != id_) continue;
        ir::Ints order = dimensions;
        std::ranges::stable_sort(
            order, {}, [&](int64_t dimension) { return least_step(leader, (*access.indices)[dimension]); });
        orders.insert(order);
      }
    }
    return orders;
  }

  /// How far the leader moves as the index does. An index that it does not follow comes last.
  static int64_t least_step(const Index& leader, const Index& index) {
    int64_t least = INT64_MAX;
    for (const Index::Term& term : index.terms) {
      if (term.atom->kind != Expr::Kind::axis) continue;
      if (const int64_t step = std::abs(stride_along(leader, term.atom->number).value_or(0)); step != 0)
        least = std::min(least, step);
    }
    return least;
  }

  Program& program_;
  const Kernel& kernel_;
  BufferId id_;
  const std::vector<const Stage*>& users_;
  int64_t max_bytes_;
  bool is_clear_ = false;  ///< The last strides that were costed have no conflict.
};

}  // namespace

void avoid_bank_conflicts(Program& program, const Kernel& kernel, int64_t max_bytes) {
  std::map<BufferId, std::vector<const Stage*>> users;
  for (const Stage& stage : kernel.stages) {
    for (const Access& access : accesses(stage)) {
      if (program.buffers[access.buffer].is_scratch && !ir::contains(users[access.buffer], &stage))
        users[access.buffer].push_back(&stage);
    }
  }
  const int64_t limit = scratch_layout(program, kernel).bytes + max_bytes;
  for (const auto& [buffer, stages] : users) {
    if (std::ranges::any_of(stages, [](const Stage* stage) {
          return stage->is<Scatter, Sort>() || !stage->block_shape.empty();
        }))
      continue;
    const int64_t room = limit - scratch_layout(program, kernel).bytes;
    LayoutSearch(program, kernel, buffer, stages,
                 program.buffers[buffer].bytes() + std::max<int64_t>(room, 0))
        .run();
  }
}

}  // namespace gradplan::codegen::cuda
