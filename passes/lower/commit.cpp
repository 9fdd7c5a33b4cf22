#include "passes/lower/commit.h"

#include <bit>
#include <map>
#include <ranges>
#include <unordered_set>

#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/non_finite.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "ir/tables.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// The three i64 scalars of a status.
struct Status {
  Value check;
  Value position;
  Value value;
};

Value integer_like(Value like, int64_t number) {
  return constant(like.builder(), like.type(), Scalar{.integer = number});
}

/// The position of the first element of `x` that is `bad`, or its size if none is, and that element.
std::pair<Value, Value> first_bad(Value x, Value bad) {
  const int64_t count = x.type().elements();
  const Ints all = axis_range(0, x.rank());
  const Value positions = reshape(iota(x.builder(), {DType::i64, {count}}, 0), x.shape());
  const Value first = reduce_min(select(bad, positions, integer_like(x, count)), all);
  return {first, reduce_sum(select(eq(positions, broadcast(first, x.shape(), {})), x, 0.0), all)};
}

Status choose(Value failed, int64_t number, Value position, Value value, const Status& otherwise) {
  return {select(failed, integer_like(position, number), otherwise.check),
          select(failed, position, otherwise.position), select(failed, value, otherwise.value)};
}

/// The status if `check`, which has the given number, fails, and else `otherwise`.
Status run_check(const Op& check, Value checked, int64_t number, const Status& otherwise) {
  const Value x = convert(checked, DType::i64);
  const Value negative = lt(x, 0.0);
  Value bad = negative | ge(x, integer_like(x, check.attributes.integer("limit")));
  for (const int64_t ignored : check.attributes.ints("ignored")) bad = bad & ne(x, integer_like(x, ignored));
  const auto [first, value] = first_bad(x, bad);
  return choose(lt(first, integer_like(first, x.type().elements())), number, first, value, otherwise);
}

/// The same for a check for non-finite values.
Status run_check_non_finite(Value firsts, int64_t number, const Status& otherwise) {
  const Value first = firsts.rank() == 0 ? firsts : first_bad(firsts, ne(firsts, 0.0)).second;
  const Value position = binary(kShiftRight, first, std::countr_zero<uint64_t>(kNonFiniteKinds));
  return choose(ne(first, 0.0), number, position, first & (kNonFiniteKinds - 1), otherwise);
}

/// The same for a `check_condition`.
Status run_check_condition(Value faults, Value shown, int64_t number, const Status& otherwise) {
  const auto first = [&](Value x) { return x.rank() == 0 ? x : first_bad(x, ne(faults, 0.0)).second; };
  const Value fault = first(faults);
  return choose(ne(fault, 0.0), number, fault - 1.0, first(shown), otherwise);
}

Value word_of(const Status& status) {
  return concat({reshape(status.check, {1}), reshape(status.position, {1}), reshape(status.value, {1})}, 0);
}

/// The status of the first replica that fails the earliest check, since a NaN spreads to the others' later
/// ones. Its position tells which replica that is.
Status agree(const Status& own, int64_t replicas) {
  const Value all = all_gather(word_of(own), replicas);
  const auto column = [&](int64_t index) {
    return reshape(slice_axis(all, 1, index, index + 1), {replicas});
  };
  const Value ranks = iota(all.builder(), {DType::i64, {replicas}}, 0);
  const Value order = select(ne(column(0), 0.0), column(0) * integer_like(ranks, replicas) + ranks,
                             integer_like(ranks, INT64_MAX));
  const Value is_first = ne(column(0), 0.0) & eq(order, broadcast(reduce_min(order, {0}), {replicas}, {}));
  const auto of_first = [&](Value by_replica) { return reduce_sum(select(is_first, by_replica, 0.0), {0}); };
  return {of_first(column(0)), of_first(column(1) * integer_like(ranks, replicas) + ranks),
          of_first(column(2))};
}

/// Builds the status and its reports, and returns the status.
Value report_checks(Rewriter& rewriter, const std::vector<const Op*>& checks,
                    std::optional<int64_t> replicas) {
  Builder& builder = rewriter.builder();
  builder.location = checks.back()->location;
  const Value zero = constant(builder, {DType::i64, {}}, 0.0);
  Status status{zero, zero, zero};
  for (int64_t number = std::ssize(checks); number > 0; --number) {
    const Op& check = *checks[number - 1];
    builder.location = check.location;
    const Value checked = rewriter[check.operands[0]];
    if (check.is(kCheckCondition)) {
      status = run_check_condition(checked, rewriter[check.operands[1]], number, status);
    } else {
      status = check.is(kCheck) ? run_check(check, checked, number, status)
                                : run_check_non_finite(checked, number, status);
    }
  }
  // A replica that stopped alone would leave the others waiting.
  if (replicas) status = agree(status, *replicas);
  const Value word = word_of(status);
  word->name = "status";
  for (int64_t number = 1; number <= std::ssize(checks); ++number) {
    const Op& check = *checks[number - 1];
    builder.location = check.location;
    builder.add(kReport, {word},
                {{"check", number},
                 {"shape", check.is(kCheck) ? check.operands[0].shape() : check.attributes.ints("shape")},
                 {"limit", check.is(kCheck) ? check.attributes.integer("limit") : 0},
                 {"subject", check.attributes.at("subject")},
                 {"shows", check.is(kCheckCondition) ? check.attributes.text("shows") : ""}});
  }
  return word;
}

/// Text IR may have its reports already, but nothing says that its writes wait for them. Its status is
/// copied, as it may also be an input or an output.
Value repeat_reports(Rewriter& rewriter, const std::vector<const Op*>& reports) {
  Builder& builder = rewriter.builder();
  builder.location = reports[0]->location;
  const Value old = rewriter[reports[0]->operands[0]];
  const Value word = apply(kReshape, {old}, {}, old.type());
  word->name = "status";
  for (const Op* report : reports) {
    builder.location = report->location;
    builder.add_like(*report, {word});
  }
  return word;
}

bool is_check(const Op& op) { return is_data_check(op) || op.is(kCheckNonFinite) || op.is(kReport); }

/// The ops that the checks depend on.
IdSet needed_by_checks(const Block& body) {
  IdSet needed;
  for (const auto& op : std::views::reverse(body)) {
    if (is_check(*op) || needed.contains(*op)) for_each_use(*op, [&](Value x) { needed.insert(x.op()); });
  }
  return needed;
}

/// Nothing if the function has no collective.
std::optional<int64_t> replicas_of(const Function& function) {
  for (const Op* op : all_ops(function.body)) {
    if (is_collective(*op)) return op->attributes.integer("replicas");
  }
  return std::nullopt;
}

}  // namespace

void commit(Function& function) {
  std::vector<const Op*> checks;
  std::map<std::string, const Op*> reads;
  ValueMap<const Op*> first_writes;
  for (const auto& op : function.body) {
    if (is_check(*op)) checks.push_back(op.get());
    if (op->is(kRead)) reads[op->attributes.text("state")] = op.get();
    if (op->is(kWrite)) first_writes.emplace(op->operands[0], op.get());
  }
  if (checks.empty()) return;

  const std::optional<int64_t> replicas = replicas_of(function);
  const IdSet needed = needed_by_checks(function.body);
  Rewriter rewriter(function);
  Builder& builder = rewriter.builder();
  const Block& body = rewriter.old_body();
  std::vector<size_t> after_checks;
  for (size_t position = 0; position < body.size(); ++position) {
    const Op& op = *body[position];
    if (op.is(kInput) || op.is(kRead) || needed.contains(op)) {
      rewriter.move(position);
    } else if (!is_check(op)) {
      after_checks.push_back(position);
    }
  }
  const Value status =
      checks[0]->is(kReport) ? repeat_reports(rewriter, checks) : report_checks(rewriter, checks, replicas);
  // Each update reads the stored status, and so comes after the kernel that writes it.
  const Value clear = eq(reshape(slice_axis(status, 0, 0, 1), {}), 0.0);
  clear->name = "status.clear";

  const auto guard = [&](const Op& write, Value value) {
    const std::string& state = write.attributes.text("state");
    const Value old =
        reads.contains(state) ? rewriter[reads[state]->result()] : read(builder, {state, value.type()});
    return select(broadcast(clear, value.shape(), {}), value, old);
  };
  std::unordered_set<const Op*> guarded;
  for (const size_t position : after_checks) {
    const Op* const op = body[position].get();
    if (op->is(kWrite) && !guarded.contains(op)) {
      builder.location = op->location;
      write(op->attributes.text("state"), guard(*op, rewriter[op->operands[0]]));
      continue;
    }
    rewriter.move(position);
    // Later uses take the guarded value too, so that it is the only one stored. After a failure their
    // results mean nothing anyway.
    for (const Value result : op->all_results()) {
      if (!first_writes.contains(result) || op->def->kind == OpKind::source) continue;
      rewriter.replace(result, guard(*first_writes[result], rewriter[result]));
      guarded.insert(first_writes[result]);
    }
  }
  remove_dead_ops(function);
}

}  // namespace gradplan::passes
