#include "passes/simplify/touched_rows.h"

#include <list>
#include <unordered_set>

#include "ir/axes.h"
#include "ir/indexing.h"
#include "ir/mix.h"
#include "ir/rewriter.h"
#include "passes/simplify/rules.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// A row that is fetched and put back costs about as much as this many that stream past.
constexpr int64_t kMinRowsPerTerm = 4;
// Bounds the recursion, and the work that is repeated for the rows.
constexpr int kMaxDepth = 64;

/// The vector of row numbers that a scatter or a gather takes along the first axis, or null.
Value rows_named_by(const Op& op) {
  if ((!is_scatter(op) && !op.is(kGather)) || op.attributes.integer("axis") != 0) return {};
  const Value index = op.operands[1];
  if (index.rank() == 1) return index;
  return index.is(kBroadcast) && index.op().attributes.ints("axes") == Ints{0} ? index.op().operands[0]
                                                                               : Value();
}

bool is_same_in_all_rows(Value x) {
  return x.is(kConstant) || (x.is(kBroadcast) && !contains(x.op().attributes.ints("axes"), 0));
}

/// What a value is in every row but those that `exceptions` name.
struct Elsewhere {
  Value equal;        ///< Null for zero.
  Values exceptions;  ///< Vectors of row numbers, by id.
};

/// Finds that for each value of a block that comes from a scatter.
class Analysis {
 public:
  Analysis(const Block& block, const TargetTraits& traits) {
    for (const auto& op : block) {
      if (op->results.size() != 1 || op->type().rank() == 0 || op->operands.empty()) continue;
      const Value rows = is_scatter(*op) ? rows_named_by(*op) : Value();
      const auto is_known = [&](Value x) { return found_.contains(x); };
      std::optional<Elsewhere> found;
      if (rows && op->type().shape[0] >= traits.min_table_rows) {
        found = of(op->operands[0]);
        add_exceptions(*found, {rows});
      } else if (op->def->kind == OpKind::elementwise && std::ranges::any_of(op->operands, is_known)) {
        found = of_elementwise(*op);
      } else if (op->is(kBroadcast) && is_known(op->operands[0]) && !of(op->operands[0]).equal &&
                 op->attributes.ints("axes")[0] == 0) {
        found = of(op->operands[0]);
      }
      if (found && terms_of(*found) * kMinRowsPerTerm <= op->type().shape[0]) found_[op->result()] = *found;
    }
  }

  bool is_empty() const { return found_.empty(); }

  Elsewhere of(Value x) const {
    if (const auto known = found_.find(x); known != found_.end()) return known->second;
    return {is_constant(x, 0) ? Value() : x};
  }

 private:
  static int64_t terms_of(const Elsewhere& elsewhere) {
    int64_t terms = 0;
    for (const Value rows : elsewhere.exceptions) terms += rows.shape()[0];
    return terms;
  }

  static void add_exceptions(Elsewhere& elsewhere, const Values& more) {
    for (const Value rows : more) {
      if (!contains(elsewhere.exceptions, rows)) elsewhere.exceptions.push_back(rows);
    }
    std::ranges::sort(elsewhere.exceptions, {}, [](Value rows) { return rows->id; });
  }

  /// Zero times a table's element, or divided by it, may be NaN. A rate, and a root plus an epsilon, are
  /// taken to give zero.
  std::optional<Elsewhere> of_elementwise(const Op& op) const {
    const auto is_zero = [&](size_t i) { return !of(op.operands[i]).equal; };
    const auto is_rate = [&](size_t i) { return is_zero(i) || is_same_in_all_rows(op.operands[i]); };
    // It equals the first of these operands, given what is known of all of them.
    const auto like = [&](size_t chosen, std::initializer_list<size_t> others = {}) {
      Elsewhere result = of(op.operands[chosen]);
      for (const size_t i : others) add_exceptions(result, of(op.operands[i]).exceptions);
      return result;
    };
    if ((op.is(kAdd) || op.is(kSub) || op.is(kOr)) && is_zero(1)) return like(0, {1});
    if ((op.is(kAdd) || op.is(kOr)) && is_zero(0)) return like(1, {0});
    if (op.is(kMul) && is_zero(0) && is_rate(1)) return like(0, {1});
    if (op.is(kMul) && is_zero(1) && is_rate(0)) return like(1);
    if (op.is(kDiv) && is_zero(0) && !is_zero(1)) {
      const Value divisor = op.operands[1];
      if (is_rate(1) || (divisor.is(kAdd) && divisor.op().operands[0].is(kSqrt) &&
                         is_same_in_all_rows(divisor.op().operands[1])))
        return like(0);
    }
    if ((op.is(kNeg) || op.is(kAbs) || op.is(kSqrt) || op.is(kConvert)) && is_zero(0)) return like(0);
    if (op.is(kSelect) && is_zero(0)) return like(2, {0});
    if (op.is(kSelect) && of(op.operands[1]).equal == of(op.operands[2]).equal) return like(1, {2});
    return std::nullopt;
  }

  ValueMap<Elsewhere> found_;
};

/// Builds some rows of the old function's values. Each term has a row, but a repeated one's stays unused.
class Rows {
 public:
  Rows(Rewriter& rewriter, Values lists, int64_t size)
      : rewriter_(rewriter), builder_(rewriter.builder()), lists_(std::move(lists)), size_(size) {
    Values parts;
    for (const Value list : lists_) parts.push_back(convert(rewriter[list], DType::i64));
    const Value all = concat(parts, 0);
    count_ = all.shape()[0];
    const Value turns = iota(builder_, {position_type(count_ + 1), {count_}}, 0);
    const Value none = constant(builder_, {turns.dtype(), {size}}, 0.0);
    owners_ = scatter(kScatterSet, none, all, turns + 1.0, 0);
    owners_->name = "row_owners";
    numbers_ = select(eq(place_of(all), turns), all, -1.0);
  }

  bool is_for(const Values& lists, int64_t size) const { return lists == lists_ && size == size_; }

  Value of(Value old, int depth = 0) {
    if (const auto known = built_.find(old); known != built_.end()) return known->second;
    const Value rows = build(old, depth);
    return built_[old] = rows;
  }

  /// `table` with its rows replaced by those of `old`.
  Value written(Value table, Value old) {
    // Stored, so that the scatter reads nothing of the table and can work in place.
    const Value rows = mix(of(old));
    return scatter(kScatterSet, table, index_for(numbers_, table), rows, 0);
  }

  /// Those rows of `old` that a vector names, or zeros for any that it does not have.
  Value taken(Value old, Value numbers) { return gather(of(old), index_for(place_of(numbers), old), 0); }

 private:
  /// Among the rows, or -1.
  Value place_of(Value numbers) const { return gather(owners_, numbers, 0) - 1.0; }

  static Value index_for(Value numbers, Value table) {
    Shape shape = table.shape();
    shape[0] = numbers.shape()[0];
    return broadcast(numbers, shape, {0});
  }

  Value build(Value old, int depth) {
    const Op& op = old.op();
    TensorType type = old.type();
    type.shape[0] = count_;
    if (op.is(kConstant)) return constant(builder_, type, *constant_value(old));
    if (op.is(kBroadcast)) {
      const Value x = op.operands[0];
      return broadcast(is_same_in_all_rows(old) ? rewriter_[x] : of(x, depth + 1), type.shape,
                       op.attributes.ints("axes"));
    }
    if (depth < kMaxDepth && is_scatter(op) && rows_named_by(op)) {
      const Value start = of(op.operands[0], depth + 1);
      const Value places = place_of(rewriter_[rows_named_by(op)]);
      return scatter(*op.def, start, index_for(places, old), rewriter_[op.operands[2]], 0);
    }
    if (depth >= kMaxDepth || op.def->kind != OpKind::elementwise)
      return gather(rewriter_[old], index_for(numbers_, old), 0);
    Values operands;
    for (const Value operand : op.operands) operands.push_back(of(operand, depth + 1));
    return apply(*op.def, operands, op.attributes,
                 op.def->declares_type ? std::optional(type) : std::nullopt);
  }

  Rewriter& rewriter_;
  Builder& builder_;
  Values lists_;
  int64_t size_;
  int64_t count_ = 0;
  Value owners_;   ///< For each of the table's rows, 1 + its last term, or 0.
  Value numbers_;  ///< For each term, its row of the table, or -1 if another owns that.
  ValueMap<Value> built_;
};

}  // namespace

void compute_touched_rows(Function& function, const TargetTraits& traits) {
  const Analysis analysis(function.body, traits);
  if (analysis.is_empty()) return;
  std::unordered_set<Value, Value::Hash> written;
  for (const auto& op : function.body) {
    if (op->is(kWrite)) written.insert(op->operands[0]);
  }
  Rewriter rewriter(function);
  std::list<Rows> all_rows;
  const auto rows_of = [&](Value old) -> Rows& {
    const Values lists = analysis.of(old).exceptions;
    for (Rows& rows : all_rows) {
      if (rows.is_for(lists, old.shape()[0])) return rows;
    }
    return all_rows.emplace_back(rewriter, lists, old.shape()[0]);
  };
  const auto is_mostly_zero = [&](Value old) { return !analysis.of(old).equal && !old.is(kConstant); };
  const auto rebuild = [&](const Op& old) -> Value {
    if (old.results.size() != 1 || old.operands.empty()) return {};
    const Value x = old.operands[0];
    if (old.is(kReduceSum) && is_mostly_zero(x) && contains(old.attributes.ints("axes"), 0))
      return reduce_sum(rows_of(x).of(x), old.attributes.ints("axes"));
    if (old.is(kGather) && is_mostly_zero(x) && rows_named_by(old))
      return rows_of(x).taken(x, rewriter[rows_named_by(old)]);
    const Value table = analysis.of(old.result()).equal;
    const bool is_wide = old.type().dtype == DType::f32 || old.type().dtype == DType::f64;
    // A scatter is in place as it is.
    if (!written.contains(old.result()) || !table || !table.is(kRead) || !is_wide || is_scatter(old))
      return {};
    return rows_of(old.result()).written(rewriter[table], old.result());
  };
  for (const auto& old : rewriter.old_body()) {
    rewriter.builder().location = old->location;
    if (const Value simpler = rebuild(*old)) {
      simpler->name = old->result()->name;
      rewriter.replace(old->result(), simpler);
    } else {
      rewriter.rewrite(*old);
    }
  }
  remove_dead_ops(function);
}

}  // namespace gradplan::passes
