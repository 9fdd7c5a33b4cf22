#include "codegen/cuda/sort_scatters.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ir/ops.h"

namespace gradplan::codegen::cuda {
namespace {

// Each term is compared with all of its chunk, and with each value of a digit.
constexpr int64_t kChunkTerms = 64;
constexpr int64_t kMaxDigitBits = 5;
// The counts are summed in a tree with this many branches at each node.
constexpr int64_t kBranches = 64;
// Positions are i32, with room for the steps of a search.
constexpr int64_t kMaxPositions = int64_t{1} << 30;
// A shorter line is sorted too if it has so many results that the tests of their blocks add up.
constexpr int64_t kMinTerms = 256;
constexpr int64_t kMinTermsTimesPoints = int64_t{1} << 35;

int64_t bits_of(int64_t number) {
  return static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(number)));
}

/// Every table is of i32, with a row for each line that has destinations of its own.
class Sorter {
 public:
  Sorter(Program& program, Stage scatter, std::vector<Stage>& stages)
      : program_(program),
        pool_(program.pool),
        scatter_(std::move(scatter)),
        axes_(*scatter_.line()),
        stages_(stages),
        terms_(round_up(scatter_.axes[axes_.term_axis].extent, kChunkTerms)),
        results_(scatter_.axes[axes_.line_axis].extent) {
    for (int64_t axis = 0; axis < std::ssize(scatter_.axes); ++axis) {
      if (axis == axes_.term_axis || !depends_on_axis(scatter_.as<Scatter>()->destination, axis)) continue;
      line_axes_.push_back(axis);
      lines_ *= scatter_.axes[axis].extent;
    }
  }

  void run() && {
    write_keys();
    for (int64_t left = bits_of(results_), passes = ceil_div(left, kMaxDigitBits); passes > 0; --passes) {
      const int64_t bits = left / passes;
      sort_by_digit(bits);
      left -= bits;
    }
    read_runs(find_runs());
    stages_.push_back(std::move(scatter_));
  }

 private:
  /// A stage in the making, and the position along its axis of lines.
  struct Draft {
    Stage stage;
    Index line;
  };

  const Expr* number(int64_t value) { return pool_.constant(DType::i32, {.integer = value}); }
  const Expr* number(const Index& index) { return pool_.index(index, DType::i32); }
  const Expr* apply(const ir::OpDef& op, const Expr* x, const Expr* y) {
    return pool_.apply(op, x->dtype, {x, y});
  }
  const Expr* test(const ir::OpDef& op, const Expr* x, const Expr* y) {
    return pool_.apply(op, DType::boolean, {x, y});
  }
  const Expr* select(const Expr* condition, const Expr* x, const Expr* y) {
    return pool_.apply(ir::kSelect, x->dtype, {condition, x, y});
  }
  const Expr* one_if(const Expr* condition) { return select(condition, number(1), number(0)); }

  int64_t length_of(BufferId table) const { return program_.buffers[table].type.shape[1]; }
  /// Zero past the row's end.
  const Expr* read(BufferId table, const Index& line, const Index& at) {
    return program_.load(table, {line, at}, pool_.in_range(at, length_of(table)));
  }
  const Expr* read(BufferId table, const Index& line, const Expr* at) {
    return program_.load(table, {line, place_in(table, at)});
  }
  Index place_in(BufferId table, const Expr* at) { return pool_.bounded(at, {0, length_of(table) - 1}); }

  BufferId add_table(const std::string& name, int64_t length) {
    return program_.add_temporary("scatter." + name, {DType::i32, {lines_, length}}, scatter_.origin);
  }

  Draft draft() {
    Draft made{{.label = "sort_terms", .origin = scatter_.origin}};
    made.line = program_.add_axis(made.stage, {lines_});
    return made;
  }

  /// Ends a stage that stores `value` into a new table.
  BufferId finish(const std::string& name, Draft made, const Index& at, const Expr* value) {
    const BufferId table = add_table(name, at.range().high + 1);
    made.stage.stores.push_back({table, {made.line, at}, value});
    stages_.push_back(std::move(made.stage));
    return table;
  }

  /// Written out, so that one thread does it, and a vector's lanes share its loads.
  const Expr* sum(int64_t count, const std::function<const Expr*(int64_t)>& term) {
    const Expr* total = number(0);
    for (int64_t i = 0; i < count; ++i) total = apply(ir::kAdd, total, term(i));
    return total;
  }

  Index line_at(const Indices& positions) const {
    Index line;
    for (const int64_t axis : line_axes_) line = line * scatter_.axes[axis].extent + positions[axis];
    return line;
  }

  /// A destination that is off the line gets the key after the last result's. So do the terms that fill the
  /// last chunk.
  void write_keys() {
    Draft made{{.label = "sort_terms", .origin = scatter_.origin}};
    Substitution onto(pool_);
    onto.axes.resize(scatter_.axes.size());
    for (const int64_t axis : line_axes_)
      onto.axes[axis] = program_.add_axis(made.stage, {scatter_.axes[axis].extent});
    const int64_t real_terms = scatter_.axes[axes_.term_axis].extent;
    const Index term = program_.add_axis(made.stage, {terms_});
    onto.axes[axes_.term_axis] = pool_.remainder(term, real_terms);
    made.line = line_at(onto.axes);
    const Expr* destination = onto(scatter_.as<Scatter>()->destination);
    const Expr* is_on_line = test(ir::kAnd, test(ir::kLe, pool_.zero(DType::i64), destination),
                                  test(ir::kLt, destination, pool_.index(results_, DType::i64)));
    keys_ = finish("keys", std::move(made), term,
                   select(test(ir::kAnd, pool_.in_range(term, real_terms), is_on_line),
                          pool_.apply(ir::kConvert, DType::i32, {destination}), number(results_)));
  }

  /// For each level of a tree over `counts`, the sum of the nodes before each one under the same parent.
  std::vector<BufferId> sums_before(BufferId counts) {
    std::vector<BufferId> levels;
    while (true) {
      const int64_t branches = std::min(length_of(counts), kBranches);
      const int64_t parents = ceil_div(length_of(counts), branches);
      Draft before = draft();
      const Index first = program_.add_axis(before.stage, {parents}) * branches;
      const Index own = program_.add_axis(before.stage, {branches});
      const Expr* total = sum(branches - 1, [&](int64_t other) {
        return select(test(ir::kLt, number(other), number(own)), read(counts, before.line, first + other),
                      number(0));
      });
      levels.push_back(finish("before", std::move(before), first + own, total));
      if (parents == 1) return levels;

      Draft sums = draft();
      const Index parent = program_.add_axis(sums.stage, {parents});
      total =
          sum(branches, [&](int64_t child) { return read(counts, sums.line, parent * branches + child); });
      counts = finish("counts", std::move(sums), parent, total);
    }
  }

  /// A term goes behind those with a smaller digit, those of earlier chunks with its own, and those before it
  /// in its chunk. Its key is rotated to bring the next digit down, so that the passes share their code.
  void sort_by_digit(int64_t bits) {
    const int64_t radix = int64_t{1} << bits;
    const int64_t chunks = terms_ / kChunkTerms;
    const auto digit_at = [&](const Index& line, const Index& term) {
      return apply(ir::kAnd, read(keys_, line, term), number(radix - 1));
    };

    Draft counting = draft();
    const Index chunk = program_.add_axis(counting.stage, {chunks});
    const Index digit = program_.add_axis(counting.stage, {radix});
    const Expr* count = sum(kChunkTerms, [&](int64_t other) {
      return one_if(test(ir::kEq, digit_at(counting.line, chunk * kChunkTerms + other), number(digit)));
    });
    const BufferId histogram = finish("counts", std::move(counting), digit * chunks + chunk, count);

    Draft ranking = draft();
    const Index first = program_.add_axis(ranking.stage, {chunks}) * kChunkTerms;
    const Index own = program_.add_axis(ranking.stage, {kChunkTerms});
    const Expr* rank = sum(kChunkTerms - 1, [&](int64_t other) {
      return one_if(
          test(ir::kAnd, test(ir::kLt, number(other), number(own)),
               test(ir::kEq, digit_at(ranking.line, first + other), digit_at(ranking.line, first + own))));
    });
    // Relative to the term's own place, so that a launch that is sampled on zeros still writes each place
    // once.
    const BufferId ranks =
        finish("ranks", std::move(ranking), first + own, apply(ir::kSub, rank, number(first + own)));

    const std::vector<BufferId> levels = sums_before(histogram);
    auto [moving, line] = draft();
    const Index term = program_.add_axis(moving, {terms_});
    const Expr* node = apply(ir::kAdd, apply(ir::kMul, digit_at(line, term), number(chunks)),
                             number(pool_.quotient(term, kChunkTerms)));
    const Expr* place = apply(ir::kAdd, number(term), read(ranks, line, term));
    for (const BufferId level : levels) {
      place = apply(ir::kAdd, place, read(level, line, node));
      node = apply(ir::kShiftRight, node, number(bits_of(kBranches - 1)));
    }
    const Indices at{line, place_in(keys_, place)};
    const Expr* key = apply(ir::kOr, apply(ir::kShiftRight, read(keys_, line, term), number(bits)),
                            apply(ir::kShiftLeft, digit_at(line, term), number(bits_of(results_) - bits)));
    const Expr* source = order_ != kNone ? read(order_, line, term) : number(term);
    keys_ = add_table("keys", terms_);
    order_ = add_table("order", terms_);
    moving.stores = {{keys_, at, key}, {order_, at, source}};
    stages_.push_back(std::move(moving));
  }

  /// For each key, how many smaller ones there are, by a binary search.
  BufferId find_runs() {
    Draft made = draft();
    const Index key = program_.add_axis(made.stage, {results_ + 1});
    const Expr* smaller = number(0);
    for (int64_t step = int64_t{1} << (bits_of(terms_) - 1); step > 0; step /= 2) {
      const Expr* more = apply(ir::kMinimum, apply(ir::kAdd, smaller, number(step)), number(terms_));
      const Expr* last = read(keys_, made.line, apply(ir::kSub, more, number(1)));
      smaller = select(test(ir::kLt, last, number(key)), more, smaller);
    }
    return finish("starts", std::move(made), key, smaller);
  }

  void read_runs(BufferId starts) {
    Substitution sorted(pool_);
    for (int64_t axis = 0; axis < std::ssize(scatter_.axes); ++axis)
      sorted.axes.push_back(pool_.axis(axis, scatter_.axes[axis].extent));
    const Index line = line_at(sorted.axes);
    const Index result = sorted.axes[axes_.line_axis];
    const Expr* first = read(starts, line, result);
    const Expr* end = read(starts, line, result + 1);
    Store& store = scatter_.stores[0];
    Scatter& kind = *scatter_.as<Scatter>();
    Index& term = sorted.axes[axes_.term_axis];
    const Expr* place = store.combine != nullptr
                            ? apply(ir::kAdd, first, number(term))
                            : apply(ir::kMaximum, apply(ir::kSub, end, number(1)), number(0));
    const int64_t last = scatter_.axes[axes_.term_axis].extent - 1;
    // An empty run at the start reads a term that may only fill a chunk.
    term = pool_.bounded(apply(ir::kMinimum, read(order_, line, place), number(last)), {0, last});
    store.value = sorted(store.value);
    if (store.combine != nullptr) {
      kind.destination = pool_.index(result, DType::i64);
      kind.run_length = apply(ir::kSub, end, first);
      return;
    }
    // Only the last term of a run counts, so this is a map.
    store.value = select(test(ir::kLt, first, end), store.value, kind.initial);
    scatter_.axes[axes_.term_axis] = {};
    scatter_.kind = LoopNest{};
    drop_single_axes();
  }

  void drop_single_axes() {
    Substitution renumber(pool_);
    for (const Axis& axis : std::exchange(scatter_.axes, {}))
      renumber.axes.push_back(program_.add_axis(scatter_, axis));
    scatter_.substitute(renumber);
  }

  Program& program_;
  ExprPool& pool_;
  Stage scatter_;
  LineAxes axes_;
  std::vector<Stage>& stages_;
  int64_t terms_;  ///< In whole chunks.
  int64_t results_;
  ir::Ints line_axes_;
  int64_t lines_ = 1;
  BufferId keys_ = kNone;
  BufferId order_ = kNone;  ///< Which term each key belongs to. Unset while that is its own place.
};

bool is_worth_sorting(const Stage& scatter, const Machine& machine) {
  const int64_t terms = scatter.axes[scatter.line()->term_axis].extent;
  const int64_t results = scatter.axes[scatter.line()->line_axis].extent;
  if (std::max(terms, results) >= kMaxPositions) return false;
  return terms >= machine.min_sorted_terms ||
         (terms >= kMinTerms && saturating_product(terms, scatter.points()) >= kMinTermsTimesPoints);
}

}  // namespace

void sort_scatters(Program& program, std::vector<Stage>& stages, const Machine& machine) {
  for (Stage& stage : std::exchange(stages, {})) {
    if (stage.is<Scatter>() && is_worth_sorting(stage, machine)) {
      Sorter(program, std::move(stage), stages).run();
    } else {
      stages.push_back(std::move(stage));
    }
  }
}

}  // namespace gradplan::codegen::cuda
