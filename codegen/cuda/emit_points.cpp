#include <llvm/IR/IRBuilder.h>

#include <unordered_set>
#include <utility>

#include "codegen/cuda/emitters.h"
#include "codegen/cuda/machine.h"
#include "codegen/cuda/thread_map.h"
#include "codegen/kernel/scatter_sort.h"
#include "codegen/llvm/scalar_ops.h"

namespace gradplan::codegen::cuda {
namespace {

using llvm::Value;
using Values = std::vector<Value*>;
using KnownLoads = std::vector<std::pair<const Expr*, Value*>>;

/// One thread's vector of points. Its arithmetic is scalar, as the hardware's is, and its accesses are wide
/// where they are aligned.
class VectorEmitter {
 public:
  VectorEmitter(TileContext& context, const Stage& stage, Point point, const Vector& vector,
                const KnownLoads& known)
      : context_(context), builder_(context.builder), stage_(stage), vector_(vector) {
    for (int64_t lane = 0; lane < vector.lanes; ++lane) {
      lanes_.emplace_back(context, stage, point);
      for (const auto& [load, value] : known) lanes_.back().define(load, value);
      if (vector.lanes > 1) ++point[vector.axis].offset;
    }
  }

  /// In each lane.
  Values values(const Expr* root) {
    if (vector_.lanes > 1) {
      ExprList needed;
      needed.add(root);
      share_between_lanes(needed.exprs());
    }
    Values found;
    for (PointEmitter& lane : lanes_) found.push_back(lane.value(root));
    return found;
  }

  /// Computes every store's value, then does the plain stores. Gives the terms of the reductions, in order.
  std::vector<Values> run() {
    if (vector_.lanes > 1) share_between_lanes(stage_.exprs());
    std::vector<Values> values;
    for (const Store& each : stage_.stores) {
      Values& own = values.emplace_back();
      for (PointEmitter& lane : lanes_) own.push_back(lane.value(each.value));
    }
    std::vector<Values> terms;
    for (size_t i = 0; i < values.size(); ++i)
      stage_.stores[i].combine != nullptr ? terms.push_back(values[i]) : store(stage_.stores[i], values[i]);
    return terms;
  }

  void store(const Store& store, const Values& values) {
    if (vector_.lanes == 1 || !vector_.is_aligned(context_.program.address(store.buffer, store.indices))) {
      for (size_t lane = 0; lane < values.size(); ++lane) lanes_[lane].store(store, values[lane]);
      return;
    }
    const DType dtype = store.value->dtype;
    llvm::Type* type = memory_type(builder_.getContext(), dtype, vector_.lanes);
    Value* packed = llvm::PoisonValue::get(type);
    for (size_t lane = 0; lane < values.size(); ++lane)
      packed = builder_.CreateInsertElement(
          packed, builder_.CreateZExtOrBitCast(values[lane], type->getScalarType()), lane);
    builder_.CreateAlignedStore(packed, lanes_[0].pointer(store.buffer, store.indices), alignment_of(dtype));
  }

 private:
  llvm::Align alignment_of(DType dtype) const {
    return llvm::Align(std::min(vector_.lanes * byte_size(dtype), kVectorBytes));
  }

  /// Does once what is the same in every lane, and each load that can be wide.
  void share_between_lanes(const std::vector<const Expr*>& exprs) {
    std::unordered_set<const Expr*> varying;
    // Plain loads come before any branch, where they can leave a loop or be joined with their neighbours.
    for (const Expr* expr : exprs) {
      if (expr->kind != Expr::Kind::load || expr->guard() != nullptr ||
          !std::ranges::all_of(expr->indices, &Index::is_affine))
        continue;
      if (!depends_on_axis(expr, vector_.axis)) lanes_[0].value(expr);
    }
    for (const Expr* expr : exprs) {
      bool varies = expr->kind == Expr::Kind::axis && expr->number == vector_.axis;
      for (const Expr* operand : expr->operands) varies |= varying.contains(operand);
      for (const Index& index : expr->indices) {
        for (const Index::Term& term : index.terms) varies |= varying.contains(term.atom);
      }
      if (varies) varying.insert(expr);
      if (expr->kind < Expr::Kind::constant) continue;
      if (!varies) {
        for (PointEmitter& lane : lanes_) lane.define(expr, lanes_[0].value(expr));
      } else if (expr->kind == Expr::Kind::load && vector_.can_load(context_.program, expr)) {
        load_wide(expr);
      }
    }
  }

  void load_wide(const Expr* load) {
    llvm::Type* type = memory_type(builder_.getContext(), load->dtype, vector_.lanes);
    Value* address = lanes_[0].pointer(load->number, load->indices);
    const Variable packed(builder_, llvm::Constant::getNullValue(type));
    const auto read = [&] {
      packed.set(builder_.CreateAlignedLoad(type, address, alignment_of(load->dtype)));
    };
    load->guard() != nullptr ? emit_if(builder_, lanes_[0].value(load->guard()), read) : read();
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      Value* element = builder_.CreateExtractElement(packed.get(), lane);
      lanes_[lane].define(load, load->dtype == DType::boolean ? builder_.CreateIsNotNull(element) : element);
    }
  }

  TileContext& context_;
  llvm::IRBuilderBase& builder_;
  const Stage& stage_;
  const Vector& vector_;
  std::vector<PointEmitter> lanes_;
};

/// Each team of threads takes one vector of results at a time.
class PointsEmitter {
 public:
  PointsEmitter(TileContext& context, const Block& block, const Stage& stage, const ir::Ints& extents)
      : context_(context),
        builder_(context.builder),
        block_(block),
        stage_(stage),
        map_(map_threads(context.program, context.kernel, stage, extents, block.threads)),
        result_vector_(map_.reduces_vector ? Vector() : map_.vector),
        point_(stage.axes.size()),
        thread_(thread_number(builder_)) {
    for (const Store& store : stage.stores) {
      if (store.combine != nullptr) reductions_.push_back(&store);
    }
    load_fixed(extents);
  }

  void emit() {
    if (map_.team == 1) {
      share_out(
          builder_, map_.parallel, point_, thread_, block_.threads,
          [&] {
            start_sums();
            add_terms(builder_.getInt32(0));
            store_results(own_results());
          },
          result_vector_.lanes);
      if (!map_.reduces_vector)
        for_each_of_tail(map_.parallel, thread_, block_.threads, [&](VectorEmitter one) { one.run(); });
      return;
    }
    // Every thread must reach the shuffles and barriers, so those with no result go round too.
    const int64_t teams = block_.threads / map_.team;
    const int64_t results = points_in(map_.parallel);
    Value* member = digit_of(builder_, thread_, map_.member_stride, map_.team);
    Value* team = digit_of(builder_, thread_, map_.member_stride == 1 ? map_.team : 1, teams);
    for_each_share(builder_, builder_.getInt32(0), results, teams, [&](Value* first) {
      Value* number = builder_.CreateAdd(first, builder_.CreateZExt(team, first->getType()));
      Value* has_result = results % teams == 0 ? builder_.getTrue() : is_below(builder_, number, results);
      move_to(builder_, map_.parallel, number, point_, result_vector_.lanes);
      start_sums();
      emit_if(builder_, has_result, [&] { add_terms(member); });
      std::vector<Values> sums = own_results();
      for (size_t i = 0; i < sums.size(); ++i) combine_in_team(i, sums[i], member);
      emit_if(builder_, builder_.CreateAnd(has_result, builder_.CreateIsNull(member)),
              [&] { store_results(sums); });
    });
  }

 private:
  /// Loads what is the same in the whole tile, such as a learning rate, before the loops.
  void load_fixed(const ir::Ints& extents) {
    PointEmitter corner(context_, stage_, point_);
    for (const Expr* load : stage_.closure().loads) {
      bool is_fixed = load->guard() == nullptr && std::ranges::all_of(load->indices, &Index::is_affine) &&
                      std::ranges::find(stage_.stores, load->number, &Store::buffer) == stage_.stores.end();
      for (int64_t axis = 0; axis < std::ssize(extents); ++axis)
        is_fixed = is_fixed && (extents[axis] == 1 || !depends_on_axis(load, axis));
      if (is_fixed) fixed_.emplace_back(load, corner.value(load));
    }
  }

  Value* combine(size_t i, Value* x, Value* y) {
    return emit_combine(builder_, *reductions_[i]->combine, reductions_[i]->value->dtype, x, y);
  }

  void start_sums() {
    for (const Store* store : reductions_) {
      std::vector<Variable>& own = sums_.emplace_back();
      for (int64_t lane = 0; lane < map_.vector.lanes; ++lane)
        own.emplace_back(builder_,
                         emit_identity(builder_.getContext(), *store->combine, store->value->dtype));
    }
  }

  /// Visits this thread's share of the points of `loops` that no whole vector covers.
  void for_each_of_tail(std::vector<Loop> loops, Value* first, int64_t step,
                        const std::function<void(VectorEmitter)>& visit) {
    if (map_.tail == 0) return;
    const int64_t start = std::exchange(loops.back().extent, map_.tail) * map_.vector.lanes;
    const Vector scalar;
    share_out(builder_, loops, point_, first, step, [&] {
      point_[map_.vector.axis].offset = start;
      visit({context_, stage_, point_, scalar, fixed_});
    });
  }

  void add(size_t i, const Values& terms) {
    for (size_t lane = 0; lane < terms.size(); ++lane)
      sums_[i][lane].set(combine(i, sums_[i][lane].get(), terms[lane]));
  }

  Value* run_length() {
    return PointEmitter(context_, stage_, point_).value(stage_.as<Scatter>()->run_length);
  }

  void add_run(Value* member) {
    const auto add_term = [&](Value* number) {
      Point at = point_;
      at[stage_.line()->term_axis] = {builder_.CreateZExt(number, builder_.getInt64Ty())};
      add(0, VectorEmitter(context_, stage_, at, map_.vector, fixed_).values(reductions_[0]->value));
    };
    emit_loop(builder_, member, run_length(), map_.team, add_term, /*may_be_empty=*/true);
  }

  void add_terms(Value* member) {
    if (has_runs(stage_)) {
      add_run(member);
      return;
    }
    const auto add_all = [&](VectorEmitter emitter) {
      for (size_t i = 0; const Values& terms : emitter.run()) add(i++, terms);
    };
    share_out(
        builder_, map_.reduced, point_, member, map_.team,
        [&] { add_all({context_, stage_, point_, map_.vector, fixed_}); },
        map_.reduces_vector ? map_.vector.lanes : 1);
    if (map_.reduces_vector) for_each_of_tail(map_.reduced, member, map_.team, add_all);
  }

  /// For each reduction, this thread's share of each lane's result.
  std::vector<Values> own_results() {
    std::vector<Values> results(sums_.size());
    for (size_t i = 0; i < sums_.size(); ++i) {
      for (const Variable& sum : sums_[i]) {
        if (map_.reduces_vector && !results[i].empty()) {
          results[i][0] = combine(i, results[i][0], sum.get());
        } else {
          results[i].push_back(sum.get());
        }
      }
    }
    return results;
  }

  /// Leaves the whole results in the team's first member: by shuffles within a warp, and then between warps.
  void combine_in_team(size_t i, Values& sums, Value* member) {
    const int64_t span = map_.member_stride * map_.team;
    for (int64_t distance = map_.member_stride; distance < std::min(span, kWarpThreads); distance *= 2) {
      for (Value*& sum : sums) sum = combine(i, sum, exchange(builder_, sum, distance));
    }
    const int64_t apart = std::max(map_.member_stride, kWarpThreads);
    if (span <= apart) return;
    llvm::Type* type = memory_type(builder_.getContext(), reductions_[i]->value->dtype);
    // A row's warps each have one value, and those lie side by side.
    const int64_t packing = map_.member_stride == 1 ? kWarpThreads : 1;
    const auto place = [&](size_t lane, int64_t other) {
      Value* own =
          builder_.CreateGEP(type, block_.exchange, builder_.CreateUDiv(thread_, builder_.getInt32(packing)));
      return builder_.CreateConstGEP1_64(
          type, own, static_cast<int64_t>(lane) * block_.threads + other * apart / packing);
    };
    emit_if(builder_, builder_.CreateIsNull(digit_of(builder_, member, 1, apart / map_.member_stride)), [&] {
      for (size_t lane = 0; lane < sums.size(); ++lane)
        builder_.CreateStore(builder_.CreateZExtOrBitCast(sums[lane], type), place(lane, 0));
    });
    synchronize_block(builder_);
    std::vector<Variable> totals;
    for (Value* sum : sums) totals.emplace_back(builder_, sum);
    emit_if(builder_, builder_.CreateIsNull(member), [&] {
      for (size_t lane = 0; lane < sums.size(); ++lane) {
        for (int64_t other = 1; other < span / apart; ++other) {
          Value* theirs = builder_.CreateTruncOrBitCast(builder_.CreateLoad(type, place(lane, other)),
                                                        sums[lane]->getType());
          totals[lane].set(combine(i, totals[lane].get(), theirs));
        }
      }
    });
    // Whatever follows the last use comes after a barrier of its own, or after the kernel.
    if (i + 1 < reductions_.size() || points_in(map_.parallel) > block_.threads / map_.team)
      synchronize_block(builder_);
    for (size_t lane = 0; lane < sums.size(); ++lane) sums[lane] = totals[lane].get();
  }

  void store_run(const Values& sums) {
    const Store& store = *reductions_[0];
    const Expr* initial = stage_.as<Scatter>()->initial;
    Value* has_terms = builder_.CreateIsNotNull(run_length());
    const bool is_in_place = initial == context_.program.load(store.buffer, store.indices);
    emit_if(builder_, is_in_place ? has_terms : builder_.getTrue(), [&] {
      VectorEmitter emitter(context_, stage_, point_, result_vector_, fixed_);
      Values results = emitter.values(initial);
      for (size_t lane = 0; lane < results.size(); ++lane)
        results[lane] =
            builder_.CreateSelect(has_terms, combine(0, results[lane], sums[lane]), results[lane]);
      emitter.store(store, results);
    });
  }

  void store_results(const std::vector<Values>& results) {
    if (has_runs(stage_)) {
      store_run(results[0]);
      return;
    }
    VectorEmitter emitter(context_, stage_, point_, result_vector_, fixed_);
    for (size_t i = 0; i < results.size(); ++i) emitter.store(*reductions_[i], results[i]);
  }

  TileContext& context_;
  llvm::IRBuilderBase& builder_;
  const Block& block_;
  const Stage& stage_;
  ThreadMap map_;
  Vector result_vector_;
  Point point_;
  Value* thread_;
  KnownLoads fixed_;
  std::vector<const Store*> reductions_;
  std::vector<std::vector<Variable>> sums_;  ///< By reduction and lane.
};

}  // namespace

void emit_points(TileContext& context, const Block& block, const Stage& stage, const ir::Ints& extents) {
  PointsEmitter(context, block, stage, extents).emit();
}

}  // namespace gradplan::codegen::cuda
