#include "passes/replicas/shard.h"

#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "ir/collectives.h"
#include "ir/indexing.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/fusion/storage.h"
#include "passes/lower/mix_precision.h"
#include "passes/replicas/pack_shards.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// A smaller tensor would save less than the alignment of its copies costs.
constexpr int64_t kMinMovedElements = 256;

/// Whether each element of the result comes from the operands' elements at the same row-major position.
bool keeps_positions(const Op& op) { return op.def->kind == OpKind::elementwise || op.is(kReshape); }

bool reduces_everything(const Op& op) {
  return (op.is(kReduceSum) || op.is(kReduceMax) || op.is(kReduceMin) || op.is(kVectorNorm)) &&
         op.type().elements() == 1 && is_float(op.type().dtype);
}

using StateByName = std::unordered_map<std::string_view, const StateVariable*>;

/// The values that have the same bits on every replica.
ValueSet uniform_values(const StateByName& state, const Block& body) {
  ValueSet uniform;
  for (const auto& op : body) {
    bool is_uniform = std::ranges::all_of(op->operands, [&](Value x) { return uniform.contains(x); });
    if (is_collective(*op)) is_uniform = !op->is(kReduceScatter) && !op->is(kScatterShards);
    if (op->is(kInput) || !op->regions.empty()) is_uniform = false;
    if (op->is(kRead)) {
      const StateRole role = state.at(op->attributes.text("state"))->role;
      is_uniform = role != StateRole::buffer && role != StateRole::seed;
    }
    if (is_uniform) std::ranges::copy(op->all_results(), std::inserter(uniform, uniform.end()));
  }
  return uniform;
}

class Sharder {
 public:
  Sharder(const StateByName& state, Function& function, const std::set<std::string>& names, int64_t replicas)
      : state_(state),
        function_(function),
        names_(names),
        replicas_(replicas),
        uniform_(uniform_values(state, function.body)) {
    for (const auto& op : std::views::reverse(function.body)) {
      if (touches_shard(*op, kWrite) || (keeps_positions(*op) && feeds_state_.contains(op->result())))
        feeds_state_.insert(op->operands.begin(), op->operands.end());
    }
  }

  void run() {
    Rewriter rewriter(function_);
    rewriter_ = &rewriter;
    for (const auto& op : rewriter.old_body())
      rewriter.rewrite(*op, [&](Rewriter&, const Op& old, const Values&) {
        return &old == op.get() ? shard(old) : std::nullopt;
      });
    remove_dead_ops(function_);
  }

 private:
  bool touches_shard(const Op& op, const OpDef& access) const {
    return op.is(access) && names_.contains(op.attributes.text("state"));
  }

  bool is_parameter(Value old) const {
    return old.is(kRead) && state_.at(old.op().attributes.text("state"))->role == StateRole::parameter;
  }

  /// A value that is computed in parts is also gathered at once. That dies unless something needs the whole.
  std::optional<Values> shard(const Op& old) {
    if (touches_shard(old, kWrite)) {
      write(old.attributes.text("state"), padded_with(old.operands[0], 0));
      return Values();
    }
    if (reduces_everything(old) && parts_.contains(old.operands[0])) return Values{reduce_parts(old)};
    const Value part = compute_part(old);
    if (!part) return std::nullopt;
    part->name = old.result()->name;
    parts_[old.result()] = part;
    origins_[old.result()] = origin_of(old);
    return Values{carrying(name_for(old, "whole"), gather_shards(part, old.type().shape, replicas_))};
  }

  /// Null for an op that stays whole.
  Value compute_part(const Op& old) {
    if (touches_shard(old, kRead)) {
      const Value part = read(rewriter_->builder(), *state_.at(old.attributes.text("state")));
      set_arrival(part, arrival_of(old));
      return part;
    }
    if (old.is(kAllReduce) && old.attributes.text("combiner") == "sum" && feeds_state_.contains(old.result()))
      return carrying(old.result()->name, scatter_shards((*rewriter_)[old.operands[0]], replicas_));
    if (!keeps_positions(old) || !uniform_.contains(old.result())) return {};
    // What the model makes of a parameter starts from the gathered one, which then serves all such uses.
    const auto leads = [&](Value x) {
      return parts_.contains(x) && (!is_parameter(x) || feeds_state_.contains(old.result()));
    };
    if (std::ranges::none_of(old.operands, leads)) return {};
    Values operands;
    for (const Value operand : old.operands) operands.push_back(part_of(operand));
    if (old.is(kReshape)) return operands[0];
    return apply(*old.def, operands, old.attributes,
                 old.def->declares_type ? std::optional(part_type(old.result())) : std::nullopt);
  }

  Value reduce_parts(const Op& old) {
    const bool is_sum = old.is(kReduceSum) || old.is(kVectorNorm);
    const Value x =
        padded_with(old.operands[0], is_sum ? 0 : identity_of(combiner_of(*old.def), old.type().dtype));
    const Value own =
        apply(is_sum ? kReduceSum : *old.def, {old.is(kVectorNorm) ? x * x : x}, {{"axes", Ints{0}}});
    // The maximum and minimum of MPI and NCCL may lose a NaN.
    const Value exchanged = carrying(name_for(old, old.def->name),
                                     is_sum ? all_reduce(own, replicas_) : all_gather(own, replicas_));
    const Value total = is_sum ? exchanged : apply(*old.def, {exchanged}, {{"axes", Ints{0}}});
    return reshape(old.is(kVectorNorm) ? sqrt(total) : total, old.type().shape);
  }

  /// The state or the gradient that an op in parts is computed from.
  std::string origin_of(const Op& old) const {
    if (old.is(kRead)) return old.attributes.text("state");
    if (old.is(kAllReduce)) return old.result()->name;
    return origins_.at(*std::ranges::find_if(old.operands, [&](Value x) { return parts_.contains(x); }));
  }

  std::string name_for(const Op& old, std::string_view kind) {
    const std::string stem = fmt::format("{}.{}", origin_of(old), kind);
    return fmt::format("{}.{}", stem, uses_of_names_[stem]++);
  }

  TensorType part_type(Value whole) const {
    return {whole.dtype(), {ceil_div(whole.type().elements(), replicas_)}};
  }

  /// This replica's part of any value.
  Value part_of(Value old) {
    if (parts_.contains(old)) return parts_[old];
    const TensorType type = part_type(old);
    if (const auto element = constant_value(old)) return constant(rewriter_->builder(), type, *element);
    if (old.is(kBroadcast) && old.op().operands[0].type().elements() == 1)
      return broadcast(reshape((*rewriter_)[old.op().operands[0]], {}), type.shape, {});
    return reshape(
        gather(in_rows((*rewriter_)[old], replicas_), broadcast(rank(), {1, type.shape[0]}, {}), 0),
        type.shape);
  }

  /// The part, with `filler` wherever it reaches past the end of the whole.
  Value padded_with(Value old, double filler) {
    const Value part = part_of(old);
    const int64_t elements = old.type().elements();
    if (elements % replicas_ == 0) return part;
    const Value start = rank() * static_cast<double>(part.shape()[0]);
    const Value position =
        iota(rewriter_->builder(), {DType::i64, part.shape()}, 0) + broadcast(start, part.shape(), {});
    return select(lt(position, static_cast<double>(elements)), part, filler);
  }

  /// This replica's rank. All replicas run the same plan, so only a collective can tell them apart.
  Value rank() {
    if (!rank_) {
      const Value sum =
          carrying("ranks", reduce_scatter(iota(rewriter_->builder(), {DType::i64, {replicas_}}, 0)));
      rank_ = binary(kFloorDiv, sum, static_cast<double>(replicas_));
      rank_->name = "rank";
    }
    return rank_;
  }

  const StateByName& state_;
  Function& function_;
  const std::set<std::string>& names_;
  int64_t replicas_;
  ValueSet uniform_;
  ValueSet feeds_state_;  ///< The values that reach sharded state, position by position.
  Rewriter* rewriter_ = nullptr;
  ValueMap<Value> parts_;          ///< By the old value that each is a part of.
  ValueMap<std::string> origins_;  ///< Likewise.
  std::map<std::string, int64_t> uses_of_names_;
  Value rank_;
};

std::set<std::string> names_to_shard(const Module& module, const StateByName& state,
                                     const CompileOptions& options) {
  const bool shards_parameters = options.shard_parameters.value_or(false);
  const bool shards_optimizer = options.shard_optimizer.value_or(shards_parameters);
  std::set<std::string> names;
  for (const StateVariable& variable : module.state) {
    const bool is_asked = options.sharded_state.contains(variable.name) ||
                          (variable.role == StateRole::optimizer ? shards_optimizer : shards_parameters);
    if (is_asked && is_movable(variable) && !variable.is_sharded()) names.insert(variable.name);
  }
  for (const auto& function : module.functions) {
    if (names.empty()) break;
    const ValueSet uniform = uniform_values(state, function->body);
    for (const auto& op : function->body) {
      if (!op->is(kWrite) || uniform.contains(op->operands[0])) continue;
      const std::string& name = op->attributes.text("state");
      user_check(names.erase(name) == 0 || !shards_optimizer || state.at(name)->role != StateRole::optimizer,
                 op->location,
                 "the optimizer's '{}' cannot be sharded, because it is computed from one replica's inputs, "
                 "buffers or random numbers, and not only from averaged gradients",
                 name);
    }
  }
  return names;
}

}  // namespace

bool is_movable(const StateVariable& variable) {
  return (variable.role == StateRole::optimizer || variable.role == StateRole::parameter) &&
         variable.whole_type().elements() >= kMinMovedElements;
}

void shard(Module& module, const Settings& settings) {
  const int64_t replicas = settings.options.replicas;
  if (replicas == 1) return;
  StateByName state;
  for (const StateVariable& variable : module.state) state.emplace(variable.name, &variable);
  const std::set<std::string> names = names_to_shard(module, state, settings.options);
  if (names.empty()) return;
  for (StateVariable& variable : module.state) {
    if (names.contains(variable.name))
      variable.whole_shape =
          std::exchange(variable.type.shape, {ceil_div(variable.type.elements(), replicas)});
  }
  for (const auto& function : module.functions) Sharder(state, *function, names, replicas).run();
}

void narrow_gathers(Function& function) {
  if (std::ranges::none_of(function.body, [](const auto& op) { return op->is(kGatherShards); })) return;
  ValueMap<DType> needed;  // By all the users of each gather.
  for (const Op* op : all_ops(function.body)) {
    for (const Value operand : op->operands) {
      if (!operand.is(kGatherShards)) continue;
      const DType own = op->is(kConvert) && is_narrow(op->type().dtype) ? op->type().dtype : operand.dtype();
      if (needed.emplace(operand, own).first->second != own) needed[operand] = operand.dtype();
    }
  }
  rewrite(function, [&](Rewriter&, const Op& old, const Values& operands) -> std::optional<Values> {
    if (old.is(kConvert) && old.operands[0].is(kGatherShards) &&
        unwidened(operands[0]).dtype() == old.type().dtype)
      return Values{unwidened(operands[0])};
    if (!old.is(kGatherShards) || old.type().dtype != DType::f32 || !needed.contains(old.result()))
      return std::nullopt;
    const Value part = unwidened(operands[0]) != operands[0] ? unwidened(operands[0])
                                                             : convert(operands[0], needed[old.result()]);
    const Value whole = gather_shards(part, old.type().shape, old.attributes.integer("replicas"));
    return Values{convert(carrying(old.result()->name, whole), DType::f32)};
  });
}

}  // namespace gradplan::passes
