#include "codegen/cuda/library_call.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "codegen/cuda/block_product.h"
#include "codegen/kernel/loops.h"
#include "ir/axes.h"
#include "ir/ops.h"

namespace gradplan::codegen::cuda {
namespace {

// What the library is taken to gain over our own kernel, as a share of the time. It can use instructions that
// only some GPUs have.
constexpr double kPlainGain = 0.15;
constexpr double kTensorGain = 1;
// Less of that is left where both wait for memory, which has half the speed of the cache.
constexpr double kUncachedTime = 2;
constexpr double kLeastGainShare = 0.25;
// These are guesses, so a call is still tried on the GPU if it would pay with this many times the gain.
constexpr double kDoubt = 2;

constexpr int64_t kMinWorkspaceBytes = int64_t{1} << 20;
constexpr int64_t kMaxProductWorkspaceBytes = int64_t{32} << 20;
constexpr int64_t kMaxConvolutionWorkspaceBytes = int64_t{64} << 20;
// A result with fewer elements does not fill the GPU, so the library would cut its terms into parts.
constexpr int64_t kFillingElements = int64_t{1} << 21;
constexpr int64_t kMinLibraryParts = 16;
constexpr int64_t kMaxLibraryParts = 256;

/// Memory in the arena, in which the library may sum parts of long products, or rearrange operands.
void add_workspace(Program& program, const Location& origin, LibraryCall& call) {
  const auto bytes_of = [&](size_t argument) {
    return program.buffers[call.arguments[argument].buffer].bytes();
  };
  int64_t bytes = std::min(bytes_of(0) + bytes_of(1) + bytes_of(2), kMaxConvolutionWorkspaceBytes);
  if (auto* product = std::get_if<plan::LibraryProduct>(&call.operation)) {
    const int64_t results = product->batch * product->m * product->n;
    const int64_t parts = std::clamp(kFillingElements / results, kMinLibraryParts, kMaxLibraryParts);
    const int64_t wanted = results < kFillingElements ? results * parts * byte_size(DType::f32) : 0;
    bytes = std::min(std::clamp(wanted, kMinWorkspaceBytes, kMaxProductWorkspaceBytes),
                     bytes_of(0) + bytes_of(1));
    product->workspace = std::ssize(call.arguments);
  }
  call.arguments.push_back(
      {program.add_temporary("workspace", {DType::u8, {bytes}}, origin), plan::Access::write});
}

/// Makes the stages that read a contraction's tile read the library's result instead.
class Finisher {
 public:
  Finisher(Program& program, const Kernel& kernel, const LibraryOffer& offer)
      : program_(program),
        kernel_(kernel),
        contraction_(kernel.stages[0]),
        tile_(contraction_.stores[0].buffer),
        strides_(offer.result_strides),
        dtype_(factor_of(contraction_, 0)->dtype) {
    for (int64_t axis = 0; axis < std::ssize(contraction_.axes); ++axis) {
      if (!contraction_.axes[axis].reduced) tile_axes_.push_back(axis);
    }
    // cuDNN's fast engines give their operands' type, as they do for autocast.
    if (std::holds_alternative<plan::LibraryProduct>(offer.call.operation) && !is_always_rounded())
      dtype_ = DType::f32;
    plain_store_ = find_plain_store();
  }

  /// What the kernels then move besides the contraction's own traffic.
  int64_t passed_bytes() const {
    const int64_t bytes = own_result().bytes();
    return plain_store_ == nullptr ? 2 * bytes : does_more() ? bytes : 0;
  }

  /// Gives the buffer that the library writes, and adds the kernel that follows it, if one must.
  BufferId finish(std::vector<Kernel>& kernels) {
    result_ = plain_store_ != nullptr ? plain_store_->buffer : program_.add_buffer(own_result());
    Kernel finish{.grid = kernel_.grid, .threads = kernel_.threads};
    Substitution substitution(program_.pool);
    substitution.on_load = [&](const Expr* load) { return load->number == tile_ ? from_result(load) : load; };
    for (const Stage& stage : kernel_.stages | std::views::drop(1)) {
      Stage& own = finish.stages.emplace_back(stage);
      own.label = contraction_.label + "_finish";
      std::erase_if(own.stores, [&](const Store& store) { return store.buffer == result_; });
      own.substitute(substitution);
      if (own.stores.empty()) finish.stages.pop_back();
    }
    if (!finish.stages.empty()) kernels.push_back(std::move(finish));
    return result_;
  }

 private:
  bool is_tile(const Expr* expr) const { return expr->kind == Expr::Kind::load && expr->number == tile_; }
  bool is_rounding(const Expr* expr) const {
    return expr->op == &ir::kConvert && expr->dtype == dtype_ && is_tile(expr->operands[0]);
  }
  bool does_more() const { return kernel_.stages.size() > 2 || kernel_.stages[1].stores.size() > 1; }

  bool is_always_rounded() const {
    const auto reads_tile = [&](const Expr* expr) {
      return std::ranges::any_of(expr->operands, [&](const Expr* operand) { return is_tile(operand); });
    };
    return std::ranges::all_of(kernel_.stages | std::views::drop(1), [&](const Stage& stage) {
      return std::ranges::none_of(stage.stores, [&](const Store& store) { return is_tile(store.value); }) &&
             std::ranges::all_of(stage.closure().exprs,
                                 [&](const Expr* expr) { return !reads_tile(expr) || is_rounding(expr); });
    });
  }

  /// The position on each of the tile's axes within the whole contraction.
  Indices position_of(const Expr* load) const {
    Indices at = load->indices;
    for (size_t i = 0; i < at.size(); ++i) {
      const int64_t grid_axis = contraction_.axes[tile_axes_[i]].grid_axis;
      if (grid_axis != kNone) at[i] = at[i] + program_.origin(kernel_, grid_axis);
    }
    return at;
  }

  /// The axes that count the parts of a long sum come after those that the offer knows.
  int64_t result_rank() const {
    return std::ranges::lower_bound(tile_axes_, std::ssize(strides_)) - tile_axes_.begin();
  }

  Buffer own_result() const {
    Buffer buffer{.name = contraction_.label + ".library", .type = {dtype_}, .origin = contraction_.origin};
    for (const int64_t axis : tile_axes_ | std::views::take(result_rank())) {
      buffer.type.shape.push_back(contraction_.axes[axis].extent);
      buffer.strides.push_back(strides_[axis]);
    }
    return buffer;
  }

  /// A store of the result as it is, laid out as the library has it. The library can then do that store.
  const Store* find_plain_store() const {
    const Stage& copy = kernel_.stages[1];
    for (const Store& store : copy.stores) {
      const Expr* load =
          is_narrow(dtype_) && is_rounding(store.value) ? store.value->operands[0] : store.value;
      if (!is_tile(load) || store.value->dtype != dtype_ || store.combine != nullptr ||
          program_.buffers[store.buffer].is_scratch || result_rank() != std::ssize(tile_axes_) ||
          program_.address(store.buffer, store.indices) !=
              program_.pool.dot(position_of(load), own_result().strides))
        continue;
      const auto uses = [&](const Stage& stage) {
        return std::ranges::count(accesses(stage), store.buffer, &Access::buffer);
      };
      const bool is_read_alike =
          std::ranges::all_of(kernel_.stages | std::views::drop(2), [&](const Stage& stage) {
            return std::ranges::none_of(stage.closure().loads,
                                        [&](const Expr* each) { return is_tile(each); });
          });
      const auto tile_loads =
          std::ranges::count_if(copy.closure().loads, [&](const Expr* each) { return is_tile(each); });
      if (uses(contraction_) == 0 && uses(copy) == 1 && tile_loads == 1 && is_read_alike) return &store;
    }
    return nullptr;
  }

  /// The first part of a long sum gets all of it, and the others are zero.
  const Expr* from_result(const Expr* load) {
    ExprPool& pool = program_.pool;
    Indices at = position_of(load);
    const Expr* guard = load->guard() != nullptr ? load->guard() : pool.truth(true);
    for (; std::ssize(at) > result_rank(); at.pop_back())
      guard = pool.apply(ir::kAnd, DType::boolean, {guard, pool.in_range(at.back(), 1)});
    const Expr* value = program_.load(result_, plain_store_ != nullptr ? plain_store_->indices : at, guard);
    return is_narrow(dtype_) ? pool.apply(ir::kConvert, DType::f32, {value}) : value;
  }

  Program& program_;
  const Kernel& kernel_;
  const Stage& contraction_;
  BufferId tile_;
  ir::Ints tile_axes_;
  ir::Ints strides_;
  DType dtype_;
  const Store* plain_store_ = nullptr;
  BufferId result_ = kNone;
};

int64_t arena_bytes(const Program& program, BufferId id) {
  const Buffer& buffer = program.buffers[id];
  return buffer.space == plan::Space::arena ? std::min(buffer.bytes(), kMaxElements) : 0;
}

}  // namespace

double library_gain(const Program& program, const Stage& contraction, const Machine& machine) {
  const DType dtype = factor_of(contraction, 0)->dtype;
  const bool is_convolution = contraction.as<Contraction>()->is_convolution;
  const double multiplying =
      static_cast<double>(contraction.points()) / machine.products_per_cycle(dtype, is_convolution);
  const double most =
      multiplying *
      (machine.precision_of(dtype, is_convolution) == Precision::f32 ? kPlainGain : kTensorGain);
  double loading = 0;
  for (size_t i = 0; i < 2; ++i) {
    const auto bytes = static_cast<double>(program.buffers[factor_of(contraction, i)->number].bytes());
    if (bytes > machine.traits.cache_bytes) loading += kUncachedTime * bytes / machine.bytes_per_cycle;
  }
  return std::clamp(multiplying + most - loading, kLeastGainShare * most, most);
}

double gain_over(const Tiling& ours, const Program& program, const Stage& contraction,
                 const Machine& machine) {
  const DType dtype = factor_of(contraction, 0)->dtype;
  double moving = 0;
  for (const Access& access : accesses(contraction)) {
    const auto bytes = static_cast<double>(program.buffers[access.buffer].type.elements() * byte_size(dtype));
    if (bytes > machine.traits.cache_bytes) moving += kUncachedTime * bytes / machine.bytes_per_cycle;
  }
  const double theirs =
      std::max(moving, static_cast<double>(contraction.points()) / machine.products_per_cycle(dtype, true));
  const double most = library_gain(program, contraction, machine);
  return std::clamp(ours.time_in_steps * static_cast<double>(machine.multiprocessors) - theirs,
                    kLeastGainShare * most, most);
}

void add_library_call(Program& program, Kernel& kernel, LibraryOffer offer, const Machine& machine) {
  if (!offer.call.is_whole) {
    Finisher finisher(program, kernel, offer);
    const auto passed = static_cast<double>(finisher.passed_bytes());
    const double cost = passed / machine.bytes_per_cycle +
                        (passed > 0 ? machine.launch_time * static_cast<double>(machine.multiprocessors) : 0);
    if (kDoubt * offer.gain < cost && !machine.tries_every_way) return;
    offer.call.is_preferred &= offer.gain >= cost;
    std::vector<Kernel> finish;
    offer.call.arguments.push_back({finisher.finish(finish), plan::Access::write});
    kernel.finish = std::move(finish);
  }
  add_workspace(program, kernel.stages[0].origin, offer.call);
  kernel.library = std::move(offer.call);
}

void drop_library_calls_at_peak(Program& program) {
  const auto is_optional = [](const Kernel& kernel) { return kernel.library && !kernel.library->is_whole; };
  std::map<BufferId, Range> lives;
  for (int64_t index = 0; const Kernel& kernel : program.kernels) {
    for (const plan::Argument& argument :
         is_optional(kernel) ? arguments(program, kernel) : launch_arguments(program, kernel))
      lives.try_emplace(argument.buffer, Range{index}).first->second.high = index;
    ++index;
  }
  ir::Ints live(program.kernels.size() + 1);
  for (const auto& [buffer, life] : lives) {
    live[life.low] += arena_bytes(program, buffer);
    live[life.high + 1] -= arena_bytes(program, buffer);
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  const int64_t peak = std::ranges::max(live);
  for (int64_t index = 0; Kernel& kernel : program.kernels) {
    int64_t bytes = live[index++];
    if (!is_optional(kernel)) continue;
    for (const plan::Argument& argument : kernel.library->arguments)
      bytes += lives.contains(argument.buffer) ? 0 : arena_bytes(program, argument.buffer);
    if (bytes <= peak) continue;
    kernel.library.reset();
    kernel.finish.clear();
  }
}

}  // namespace gradplan::codegen::cuda
