#include <llvm/IR/IRBuilder.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "codegen/cpu/stage_emitters.h"
#include "codegen/llvm/scalar_ops.h"

namespace gradplan::codegen::cpu {
namespace {

using llvm::Value;

constexpr int64_t kMaxUnroll = 4;
// Unrolling stops once a loop's body would have about this many operations.
constexpr int64_t kUnrolledOperations = 64;
// A stage with fewer points is over before unrolling has gained what it costs to compile.
constexpr int64_t kMinUnrolledPoints = 1 << 14;
// A series is a long chain in which each instruction waits for the last, and a core does not look far enough
// ahead to overlap several. A vector of so many bytes takes several registers, whose chains run side by side.
constexpr int64_t kSeriesBytes = 128;
constexpr int64_t kMinSeriesPoints = 1 << 12;
// In operations: each lane of a gather or scatter, and summing across a vector.
constexpr double kCostPerGatheredLane = 1.5;
constexpr double kCostOfHorizontalSum = 10;

class VectorizedStage {
 public:
  VectorizedStage(TileContext& context, const Stage& stage, const std::vector<Loop>& loops,
                  const Machine& machine)
      : context_(context), stage_(stage), point_(stage.axes.size()) {
    for (const Store& store : stage.stores) {
      if (store.combine != nullptr) reductions_.push_back(&store);
    }
    int64_t widest = 4;
    for (const Expr* expr : stage.exprs()) {
      operations_ += expr->kind == Expr::Kind::apply ? 1 : 0;
      if (expr->dtype == DType::f64) widest = 8;
    }
    width_ = machine.vector_bytes / widest;
    choose_vector_loop(loops);
    for (const Loop& loop : loops) {
      if (loop.axis != vector_.axis) (loop.reduced ? reduced_ : parallel_).push_back(loop);
    }
    const int64_t registers = choose_registers(machine);
    unroll_ = std::max<int64_t>(choose_unroll(machine) / registers, 1);
    width_ *= registers;
  }

  void emit() {
    for_points(context_, parallel_, point_, [&] {
      if (vector_.reduced) {
        emit_along_reduction();
      } else {
        for_blocks(context_, vector_, unroll_ * width_,
                   [&](Position start, int64_t size) { emit_across_results(start, size); });
      }
    });
  }

 private:
  /// One running result for each reduction.
  using Accumulators = std::vector<Variable>;

  int64_t choose_unroll(const Machine& machine) const {
    if (stage_.points() < kMinUnrolledPoints) return 1;
    int64_t unroll = std::clamp<int64_t>(kUnrolledOperations / (operations_ + 1), 1, kMaxUnroll);
    // Several sums at once hide the latency of each; too many would spill.
    if (!reductions_.empty()) {
      unroll = std::clamp<int64_t>(machine.vector_registers / 4 / std::ssize(reductions_), 1,
                                   std::max<int64_t>(unroll, 2));
    }
    return std::bit_floor(static_cast<uint64_t>(unroll));
  }

  /// For each vector.
  int64_t choose_registers(const Machine& machine) const {
    const ExprClosure& closure = stage_.closure();
    int64_t bytes = machine.vector_bytes;
    // A part of a line that passes the cache by costs more than it saves.
    if (std::ranges::any_of(stage_.stores, &Store::is_streamed)) bytes = kCacheLineBytes;
    if (stage_.points() >= kMinSeriesPoints && std::ranges::any_of(closure.exprs, is_series, &Expr::op) &&
        std::ranges::none_of(closure.loads, &Expr::guard))
      bytes = kSeriesBytes;
    int64_t registers = bytes / machine.vector_bytes;
    while (registers > 1 && !is_dense(registers * width_)) registers /= 2;
    return registers;
  }

  /// Whether the loop has a vector of so many lanes, and that needs no gather.
  bool is_dense(int64_t lanes) const {
    return vector_.extent >= lanes && std::ranges::all_of(accesses(stage_), [&](const Access& access) {
             const Index address = context_.program.address(access.buffer, *access.indices);
             const auto stride = lane_stride(context_.kernel, stage_, address, vector_.axis, lanes);
             return stride == 0 || stride == 1;
           });
  }

  void choose_vector_loop(const std::vector<Loop>& loops) {
    const std::vector<Access> touched = accesses(stage_);
    double terms = 1;
    for (const Loop& loop : loops) terms *= loop.reduced ? static_cast<double>(loop.extent) : 1;
    auto best = static_cast<double>(operations_ + std::ssize(touched));
    for (const Loop& loop : loops) {
      auto cost = static_cast<double>(operations_);
      for (size_t i = 0; i < touched.size(); ++i) {
        const Index address = context_.program.address(touched[i].buffer, *touched[i].indices);
        const auto stride = lane_stride(context_.kernel, stage_, address, loop.axis, width_);
        const double own = stride == 0 || stride == 1
                               ? 1
                               : kCostPerGatheredLane * static_cast<double>(std::min(width_, loop.extent));
        const bool once_per_result =
            touched[i].writes && stage_.stores[i + stage_.stores.size() - touched.size()].combine != nullptr;
        cost += once_per_result ? own / terms : own;
      }
      cost *= static_cast<double>(ceil_div(loop.extent, width_)) / static_cast<double>(loop.extent);
      if (loop.reduced) cost += kCostOfHorizontalSum * static_cast<double>(reductions_.size()) / terms;
      if (cost > best) continue;
      best = cost;
      vector_ = loop;
    }
  }

  PointEmitter at(Position position, int64_t lanes) {
    if (vector_.axis != kNone) point_[vector_.axis] = position;
    return {context_, stage_, point_, {vector_.axis, lanes, width_}};
  }

  Accumulators start_accumulators(int64_t lanes) {
    Accumulators accumulators;
    for (const Store* store : reductions_) {
      accumulators.emplace_back(context_.builder, emit_identity(context_.builder.getContext(),
                                                                *store->combine, store->value->dtype, lanes));
    }
    return accumulators;
  }

  Value* combine(size_t reduction, Value* x, Value* y) {
    const Store& store = *reductions_[reduction];
    return emit_combine(context_.builder, *store.combine, store.value->dtype, x, y);
  }

  void accumulate(Position position, int64_t lanes, const Accumulators& accumulators) {
    const std::vector<Value*> terms = at(position, lanes).run();
    for (size_t i = 0; i < terms.size(); ++i)
      accumulators[i].set(combine(i, accumulators[i].get(), terms[i]));
  }

  /// Each lane has a result of its own, so a map is a reduction over no loops.
  void emit_across_results(Position start, int64_t size) {
    std::vector<Accumulators> accumulators;
    for (int64_t done = 0; done < size; done += width_)
      accumulators.push_back(start_accumulators(std::min(width_, size - done)));
    for_points(context_, reduced_, point_, [&] {
      for (int64_t done = 0; done < size; done += width_)
        accumulate(start + done, std::min(width_, size - done), accumulators[done / width_]);
    });
    for (int64_t done = 0; done < size; done += width_) {
      PointEmitter result = at(start + done, std::min(width_, size - done));
      for (size_t i = 0; i < reductions_.size(); ++i)
        result.store(*reductions_[i], accumulators[done / width_][i].get());
    }
  }

  /// The lanes share one result, and are combined at the end.
  void emit_along_reduction() {
    std::vector<Accumulators> whole;
    for (int64_t i = 0; i < std::min(unroll_, vector_.extent / width_); ++i)
      whole.push_back(start_accumulators(width_));
    const int64_t rest = vector_.extent % width_;
    const Accumulators tail = rest > 0 ? start_accumulators(rest) : Accumulators();
    for_points(context_, reduced_, point_, [&] {
      for_blocks(context_, vector_, unroll_ * width_, [&](Position start, int64_t size) {
        for (int64_t done = 0; done < size; done += width_) {
          const int64_t lanes = std::min(width_, size - done);
          accumulate(start + done, lanes, lanes == width_ ? whole[done / width_] : tail);
        }
      });
    });
    PointEmitter result = at({}, 1);
    for (size_t i = 0; i < reductions_.size(); ++i) {
      Value* total = rest > 0 ? padded(i, tail[i].get()) : nullptr;
      for (const Accumulators& part : whole)
        total = total != nullptr ? combine(i, total, part[i].get()) : part[i].get();
      result.store(*reductions_[i], across_lanes(i, total));
    }
  }

  Value* padded(size_t reduction, Value* part) {
    llvm::IRBuilderBase& builder = context_.builder;
    const Store& store = *reductions_[reduction];
    const int64_t lanes = lanes_of(part);
    const auto identity = [&](int64_t count) {
      return emit_identity(builder.getContext(), *store.combine, store.value->dtype, count);
    };
    if (lanes == 1) return builder.CreateInsertElement(identity(width_), part, uint64_t{0});
    std::vector<int> mask(width_, static_cast<int>(lanes));
    std::iota(mask.begin(), mask.begin() + lanes, 0);
    return builder.CreateShuffleVector(part, identity(lanes), mask);
  }

  Value* across_lanes(size_t reduction, Value* vector) {
    llvm::IRBuilderBase& builder = context_.builder;
    for (int64_t half = width_ / 2; half > 1; half /= 2) {
      std::vector<int> mask(half);
      std::iota(mask.begin(), mask.end(), 0);
      Value* low = builder.CreateShuffleVector(vector, mask);
      std::iota(mask.begin(), mask.end(), half);
      vector = combine(reduction, low, builder.CreateShuffleVector(vector, mask));
    }
    Value* first = builder.CreateExtractElement(vector, uint64_t{0});
    return combine(reduction, first, builder.CreateExtractElement(vector, 1));
  }

  TileContext& context_;
  const Stage& stage_;
  Point point_;
  std::vector<const Store*> reductions_;
  int64_t operations_ = 0;
  int64_t width_ = 1;
  int64_t unroll_ = 1;
  Loop vector_;  ///< With no axis, the stage is scalar.
  std::vector<Loop> parallel_;
  std::vector<Loop> reduced_;
};

}  // namespace

void emit_vectorized(TileContext& context, const Stage& stage, const std::vector<Loop>& loops,
                     const Machine& machine) {
  internal_check(context.is_first_step == nullptr || stage.stores[0].combine == nullptr,
                 "only a contraction can carry its result through the counted loop");
  VectorizedStage(context, stage, loops, machine).emit();
}

}  // namespace gradplan::codegen::cpu
