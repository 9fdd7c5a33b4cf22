#include "passes/lower/commit.h"

#include <bit>
#include <map>
#include <ranges>
#include <unordered_set>

#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/non_finite.h"
#include "ir/pauses.h"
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
  const Value all = carrying("statuses", all_gather(word_of(own), replicas));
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

/// Builds the status of more and more of a function's checks.
class StatusBuilder {
 public:
  StatusBuilder(Rewriter& rewriter, const std::vector<const Op*>& checks)
      : rewriter_(rewriter), checks_(checks) {}

  /// The status of the first `count` checks, whose operands must have been rewritten by the first such call.
  const Status& up_to(int64_t count) {
    if (const auto known = built_.find(count); known != built_.end()) return known->second;
    Builder& builder = rewriter_.builder();
    builder.location = checks_[count - 1]->location;
    const Value zero = constant(builder, {DType::i64, {}}, 0.0);
    Status status{zero, zero, zero};
    const int64_t done = built_.empty() ? 0 : built_.rbegin()->first;
    for (int64_t number = count; number > done; --number) status = run(number, status);
    if (done > 0) {
      const Status& earlier = built_.at(done);
      const Value failed = ne(earlier.check, 0.0);
      status = {select(failed, earlier.check, status.check),
                select(failed, earlier.position, status.position),
                select(failed, earlier.value, status.value)};
    }
    return built_[count] = status;
  }

 private:
  Status run(int64_t number, const Status& otherwise) {
    const Op& check = *checks_[number - 1];
    rewriter_.builder().location = check.location;
    const Value checked = rewriter_[check.operands[0]];
    if (check.is(kCheckCondition))
      return run_check_condition(checked, rewriter_[check.operands[1]], number, otherwise);
    return check.is(kCheck) ? run_check(check, checked, number, otherwise)
                            : run_check_non_finite(checked, number, otherwise);
  }

  Rewriter& rewriter_;
  const std::vector<const Op*>& checks_;
  std::map<int64_t, Status> built_;  ///< By the count.
};

/// Builds the reports of `status`, which is of all the checks, and returns its word.
Value report_checks(Builder& builder, Status status, const std::vector<const Op*>& checks,
                    std::optional<int64_t> replicas) {
  builder.location = checks[0]->location;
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

class Committer {
 public:
  explicit Committer(Function& function)
      : replicas_(replicas_of(function)),
        needed_(needed_by_checks(function.body)),
        deadlines_(function.body),
        rewriter_(function),
        builder_(rewriter_.builder()),
        body_(rewriter_.old_body()),
        statuses_(rewriter_, checks_) {
    bool has_paused = false;
    for (size_t position = 0; position < body_.size(); ++position) {
      const Op& op = *body_[position];
      if (op.is(kRead)) reads_[op.attributes.text("state")] = &op;
      if (op.is(kWrite)) first_writes_.emplace(op.operands[0], &op);
      has_paused |= op.is(kPause);
      if (op.is(kPause) && !checks_.empty() && !checks_[0]->is(kReport)) {
        checks_before_[&op] = std::ssize(checks_);
        last_before_pause_.insert(checks_.back());
      }
      if (!is_check(op)) continue;
      checks_.push_back(&op);
      if (has_paused) kept_in_place_ = position;
    }
  }

  void run() {
    const std::vector<size_t> after_checks = move_work_before_status();
    const Value status =
        checks_[0]->is(kReport)
            ? repeat_reports(rewriter_, checks_)
            : report_checks(builder_, statuses_.up_to(std::ssize(checks_)), checks_, replicas_);
    // Each update reads the stored status, and so comes after the kernel that writes it.
    clear_ = eq(reshape(slice_axis(status, 0, 0, 1), {}), 0.0);
    clear_->name = "status.clear";
    for (const size_t position : after_checks) move_guarded(position);
  }

 private:
  /// What the checks need goes ahead of the rest, unless a check follows a pause: that would run a later
  /// forward pass before an earlier backward one. Returns the positions of the other ops.
  std::vector<size_t> move_work_before_status() {
    std::vector<size_t> after_checks;
    IdSet waiting;
    int64_t checks = 0;
    for (size_t position = 0; position < body_.size(); ++position) {
      const Op& op = *body_[position];
      if (is_check(op)) {
        ++checks;
        if (last_before_pause_.contains(&op)) statuses_.up_to(checks);
      } else if (op.is(kInput) || op.is(kRead) || needed_.contains(op) ||
                 (position < kept_in_place_ && !waits_for_status(op, waiting))) {
        move(position);
      } else {
        waiting.insert(op);
        after_checks.push_back(position);
      }
    }
    return after_checks;
  }

  bool waits_for_status(const Op& op, const IdSet& waiting) const {
    bool waits =
        op.is(kWrite) || std::ranges::any_of(op.all_results(), [&](Value x) { return takes_guard(x); });
    for_each_use(op, [&](Value x) { waits |= waiting.contains(x.op()); });
    return waits;
  }

  /// Whether later uses of a written value take it guarded, so that only one is stored. After a failure their
  /// results mean nothing anyway. But a pause cannot wait for the checks that follow it.
  bool takes_guard(Value value) const {
    return first_writes_.contains(value) && value.op().def->kind != OpKind::source &&
           deadlines_[value.op()] == 0;
  }

  void move(size_t position) {
    const Op& op = *body_[position];
    const auto checks = checks_before_.find(&op);
    if (checks == checks_before_.end()) {
      rewriter_.move(position);
      return;
    }
    builder_.location = op.location;
    Values operands = rewriter_.operands_of(op);
    operands.push_back(word_of(statuses_.up_to(checks->second)));
    operands.back()->name = op.attributes.text("name") + ".status";
    builder_.add(kPause, operands, {{"name", op.attributes.at("name")}, {"checks", checks->second}});
  }

  void move_guarded(size_t position) {
    const Op& op = *body_[position];
    if (op.is(kWrite) && !guarded_.contains(&op)) {
      builder_.location = op.location;
      write(op.attributes.text("state"), guard(op, rewriter_[op.operands[0]]));
      return;
    }
    move(position);
    for (const Value result : op.all_results()) {
      if (!takes_guard(result)) continue;
      rewriter_.replace(result, guard(*first_writes_[result], rewriter_[result]));
      guarded_.insert(first_writes_[result]);
    }
  }

  Value guard(const Op& write, Value value) {
    const std::string& state = write.attributes.text("state");
    const Value old =
        reads_.contains(state) ? rewriter_[reads_[state]->result()] : read(builder_, {state, value.type()});
    return select(broadcast(clear_, value.shape(), {}), value, old);
  }

  std::optional<int64_t> replicas_;
  IdSet needed_;
  Deadlines deadlines_;
  Rewriter rewriter_;
  Builder& builder_;
  const Block& body_;
  std::vector<const Op*> checks_;
  StatusBuilder statuses_;
  std::map<std::string, const Op*> reads_;
  ValueMap<const Op*> first_writes_;
  std::unordered_set<const Op*> guarded_;                 ///< Writes whose operands have their guards.
  std::unordered_map<const Op*, int64_t> checks_before_;  ///< For each pause that needs a status.
  std::unordered_set<const Op*> last_before_pause_;       ///< Of the checks.
  size_t kept_in_place_ = 0;  ///< The ops before the last check, if that follows a pause.
  Value clear_;
};

}  // namespace

void commit(Function& function) {
  if (std::ranges::none_of(function.body, [](const auto& op) { return is_check(*op); })) return;
  Committer committer(function);
  committer.run();
  remove_dead_ops(function);
}

}  // namespace gradplan::passes
