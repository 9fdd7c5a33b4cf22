#include "passes/loops/stack_products.h"

#include "ir/axes.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/simplify/prune_scans.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// The new stacks may take this many times the memory of those that the loop has.
constexpr int64_t kMaxGrowth = 2;
// The sum must be this many times the size of a trip's operands.
constexpr int64_t kMinSumShare = 4;
constexpr int64_t kMaxStackedRank = 8;

/// A carried value that only gains a product.
struct Sum {
  int64_t position = 0;
  const Op* product = nullptr;
};

std::optional<char> unused_letter(const Op& product) {
  for (char letter = 'a'; letter <= 'z'; ++letter) {
    if (!contains(product.attributes.text("equation"), letter)) return letter;
  }
  return std::nullopt;
}

std::vector<Sum> find_sums(const Op& scan) {
  const Block& body = scan.regions[0];
  const int64_t carried = scan.attributes.integer("carried");
  const Values arguments = arguments_of(body);
  const Values& yielded = yielded_by(body);
  ValueMap<int64_t> uses;
  for (const Op* op : all_ops(body)) {
    for (const Value operand : op->operands) ++uses[operand];
  }
  Values stacked(arguments.begin() + carried, arguments.end());
  stacked.insert(stacked.end(), yielded.begin() + carried, yielded.end());
  int64_t room = 0;
  for (const Value row : stacked) room += kMaxGrowth * row.type().bytes();

  std::vector<Sum> sums;
  for (int64_t i = 0; i < carried; ++i) {
    const Value next = yielded[i];
    if (!next.is(kAdd) || next.op().operands[0] != arguments[i]) continue;
    const Value term = next.op().operands[1];
    if (!term.is(kDot) || uses[term] + uses[next] + uses[arguments[i]] != 3 || !unused_letter(term.op()) ||
        is_narrow(term.dtype()))
      continue;
    int64_t operand_bytes = 0;
    int64_t new_bytes = 0;
    for (const Value operand : term.op().operands) {
      operand_bytes += operand.type().bytes();
      new_bytes += contains(stacked, operand) ? 0 : operand.type().bytes();
    }
    const bool fits =
        std::ranges::all_of(term.op().operands, [&](Value x) { return x.rank() <= kMaxStackedRank; });
    if (!fits || kMinSumShare * operand_bytes > term.type().bytes() || new_bytes > room) continue;
    room -= new_bytes;
    stacked.insert(stacked.end(), term.op().operands.begin(), term.op().operands.end());
    sums.push_back({i, &term.op()});
  }
  return sums;
}

Values without_sums(Rewriter& rewriter, const Op& old, const Values& operands, const std::vector<Sum>& sums) {
  const int64_t carried = old.attributes.integer("carried");
  const Values arguments = arguments_of(old.regions[0]);
  const auto is_row = [&](Value x) { return contains(std::span(arguments).subspan(carried), x); };
  Values stacked = yielded_by(old.regions[0]);
  std::fill_n(stacked.begin(), carried, Value());
  for (const Sum& sum : sums) {
    for (const Value operand : sum.product->operands) {
      if (!is_row(operand) && !contains(stacked, operand)) stacked.push_back(operand);
    }
  }
  const auto body = [&](const Values& given) {
    Values yielded = rewriter.rewrite_region(old.regions[0], given);
    for (const Value more : std::span(stacked).subspan(yielded.size())) yielded.push_back(rewriter[more]);
    return yielded;
  };
  Values results = scan(
      rewriter.builder(), old.attributes.integer("trips"), {operands.begin(), operands.begin() + carried},
      {operands.begin() + carried, operands.end()}, body, old.attributes.integer("reverse") != 0);
  for (const auto& [position, product] : sums) {
    const auto stack = [&](size_t side) {
      const Value x = product->operands[side];
      return is_row(x) ? operands[position_of(arguments, x)] : results[position_of(stacked, x)];
    };
    const DotEquation equation = dot_equation(*product);
    const char trips = unused_letter(*product).value_or('a');
    rewriter.builder().location = product->location;
    const Value total =
        dot(stack(0), stack(1),
            fmt::format("{0}{1},{0}{2}->{3}", trips, equation.lhs, equation.rhs, equation.result));
    results[position] = operands[position] + total;
  }
  results.resize(old.results.size());
  return results;
}

}  // namespace

void stack_products(Function& function) {
  const auto has_sums = [](const auto& op) { return op->is(kScan) && !find_sums(*op).empty(); };
  if (std::ranges::none_of(function.body, has_sums)) return;
  rewrite(function, [](Rewriter& rewriter, const Op& old, const Values& operands) -> std::optional<Values> {
    const std::vector<Sum> sums = old.is(kScan) ? find_sums(old) : std::vector<Sum>();
    return sums.empty() ? std::nullopt : std::optional(without_sums(rewriter, old, operands, sums));
  });
  prune_scans(function);
}

}  // namespace gradplan::passes
