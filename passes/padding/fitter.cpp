#include "passes/padding/fitter.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <ranges>

#include "support/tensor_type.h"

namespace gradplan::passes {
namespace {

constexpr size_t kMostMonomials = 4096;
constexpr size_t kMostSummands = 96;
constexpr int64_t kLargestStride = 1 << 16;
constexpr int64_t kLargestGuessedOffset = 8;
constexpr int kPointsCompared = 8192;

template <class Range>
std::pair<size_t, size_t> extremes_of(const Range& numbers) {
  const auto [low, high] = std::ranges::minmax_element(numbers);
  return {low - numbers.begin(), high - numbers.begin()};
}

template <class Function>
Series generate(size_t count, const Function& at) {
  Series series(count);
  for (size_t i = 0; i < count; ++i) series[i] = at(i);
  return series;
}

/// The whole a and b for which series = a * term + b.
std::optional<std::pair<int64_t, int64_t>> line_through(const Series& term, const Series& series) {
  const auto [low, high] = extremes_of(term);
  const int64_t run = term[high] - term[low];
  if (run == 0 || (series[high] - series[low]) % run != 0) return std::nullopt;
  const int64_t scale = (series[high] - series[low]) / run;
  for (size_t i = 0; i < term.size(); ++i) {
    if (series[i] - series[low] != scale * (term[i] - term[low])) return std::nullopt;
  }
  return std::pair(scale, series[low] - scale * term[low]);
}

/// The least and the largest c for which counts = (term + c) / stride.
std::pair<int64_t, int64_t> shifts_for(const Series& term, const Series& counts, int64_t stride) {
  const Series rests = generate(term.size(), [&](size_t i) { return stride * counts[i] - term[i]; });
  return {std::ranges::max(rests), std::ranges::min(rests) + stride - 1};
}

bool reproduces(const RealFormula& formula, const Series& base, const std::vector<double>& numbers) {
  // PyTorch has rounded some numbers to float32 on their way.
  const bool are_rounded = std::ranges::all_of(numbers, [](double x) { return static_cast<float>(x) == x; });
  return std::ranges::all_of(std::views::iota(size_t{0}, base.size()), [&](size_t i) {
    const double inner = formula.scale * std::pow(base[i], formula.power) + formula.offset;
    const double error = std::abs(std::pow(inner, formula.root) - numbers[i]);
    return error <= std::abs(numbers[i]) * (are_rounded ? 0x1p-22 : 0x1p-42);
  });
}

}  // namespace

bool is_fixed(const Series& series) {
  return std::ranges::adjacent_find(series, std::not_equal_to()) == series.end();
}

void Fitter::add_size(const Series& series) {
  atoms_.push_back({Formula::size(std::ssize(sizes_)), series});
  sizes_.push_back(series);
  known_.emplace(series, atoms_.back().formula);
}

std::optional<Formula> Fitter::fit(const Series& series) {
  if (is_fixed(series)) return series[0];
  if (const auto found = known_.find(series); found != known_.end()) return found->second;
  std::optional<Formula> formula = as_product(series, atoms_.size());
  if (!formula) formula = as_affine(series);
  if (!formula) formula = as_sum(series);
  if (!formula) formula = as_quotient(series);
  if (formula) known_.emplace(series, *formula);
  return formula;
}

std::optional<Formula> Fitter::as_product(const Series& series, size_t atoms) const {
  if (is_fixed(series)) return series[0];
  if (std::ranges::count(series, 0) > 0) return std::nullopt;
  while (atoms-- > 0) {
    const auto& [formula, atom] = atoms_[atoms];
    const auto divides = [&](size_t i) { return atom[i] > 0 && series[i] % atom[i] == 0; };
    if (!std::ranges::all_of(std::views::iota(size_t{0}, series.size()), divides)) continue;
    const Series rest = generate(series.size(), [&](size_t i) { return series[i] / atom[i]; });
    if (const std::optional<Formula> others = as_product(rest, atoms + 1)) return *others * formula;
  }
  return std::nullopt;
}

std::vector<Fitter::Term> Fitter::monomials(int degree) const {
  std::vector<Term> terms = atoms_;
  std::vector<size_t> last_atoms(terms.size());
  std::iota(last_atoms.begin(), last_atoms.end(), 0);
  for (size_t begin = 0; --degree > 0;) {
    for (const size_t end = terms.size(); begin < end; ++begin) {
      for (size_t atom = last_atoms[begin]; atom < atoms_.size() && terms.size() < kMostMonomials; ++atom) {
        const Series& left = terms[begin].series;
        const Series& right = atoms_[atom].series;
        if (std::ranges::max(left) > kMaxElements / std::max<int64_t>(1, std::ranges::max(right))) continue;
        terms.push_back({terms[begin].formula * atoms_[atom].formula,
                         generate(left.size(), [&](size_t i) { return left[i] * right[i]; })});
        last_atoms.push_back(atom);
      }
    }
  }
  return terms;
}

Formula Fitter::remember(const Term& term, int64_t scale, int64_t offset) {
  const int64_t common = std::gcd(scale, offset);
  const auto reduced = [&](size_t i) { return (scale * term.series[i] + offset) / common; };
  atoms_.push_back(
      {term.formula * (scale / common) + offset / common, generate(term.series.size(), reduced)});
  return atoms_.back().formula * common;
}

std::optional<Formula> Fitter::as_affine(const Series& series) {
  const bool has_witness = !is_guess_ || series.size() > 2;
  for (const Term& term : monomials(has_witness ? 3 : 1)) {
    const auto line = line_through(term.series, series);
    if (!line) continue;
    const auto [scale, offset] = *line;
    if (has_witness || std::abs(offset) <= kLargestGuessedOffset * std::abs(scale))
      return remember(term, scale, offset);
  }
  return std::nullopt;
}

std::optional<Formula> Fitter::as_sum(const Series& series) {
  std::vector<Term> terms = monomials(is_guess_ ? 1 : 2);
  if (terms.size() > kMostSummands) terms.erase(terms.begin() + kMostSummands, terms.end());
  const size_t count = series.size();
  for (size_t second = 1; second < terms.size(); ++second) {
    for (size_t first = 0; first < second; ++first) {
      const Series& x = terms[first].series;
      const Series& y = terms[second].series;
      // Cramer's rule, on the differences from the first sample.
      const auto cross = [&](const Series& p, const Series& q, size_t i) {
        return static_cast<double>(p[1] - p[0]) * static_cast<double>(q[i] - q[0]) -
               static_cast<double>(p[i] - p[0]) * static_cast<double>(q[1] - q[0]);
      };
      size_t third = 2;
      while (third < count && cross(x, y, third) == 0) ++third;
      const bool is_solved = third + 1 < count;
      const int64_t a = is_solved ? std::llround(cross(series, y, third) / cross(x, y, third)) : 1;
      const int64_t b = is_solved ? std::llround(cross(x, series, third) / cross(x, y, third)) : 1;
      if (a == 0 || b == 0 || std::max(std::abs(a), std::abs(b)) > kLargestStride) continue;
      const int64_t common = std::gcd(a, b);
      const Term sum{terms[first].formula * (a / common) + terms[second].formula * (b / common),
                     generate(count, [&](size_t i) { return a / common * x[i] + b / common * y[i]; })};
      const auto line = line_through(sum.series, series);
      if (line && (is_solved || std::abs(line->second) <= kLargestGuessedOffset))
        return remember(sum, line->first, line->second);
    }
  }
  return std::nullopt;
}

std::optional<Formula> Fitter::as_quotient(const Series& series) {
  const auto [low, high] = extremes_of(series);
  int64_t common = 0;
  for (const int64_t number : series) common = std::gcd(common, number - series[low]);
  for (const int64_t scale : {is_guess_ ? 1 : common, int64_t{1}}) {
    const Series counts = generate(series.size(), [&](size_t i) { return series[i] / scale; });
    const int64_t rise = counts[high] - counts[low];
    std::vector<Formula> rivals;
    for (const Term& term : monomials(1) | std::views::reverse) {
      const int64_t run = term.series[high] - term.series[low];
      const int64_t largest = is_guess_ ? kLargestGuessedOffset : rise > 1 ? run / (rise - 1) : 4 * run;
      for (int64_t stride = std::max<int64_t>(2, run / (rise + 1)); stride <= largest; ++stride) {
        const auto [least, most] = shifts_for(term.series, counts, stride);
        for (const int64_t shift :
             is_guess_ ? ir::Ints{0, stride - 1} : ir::Ints{(least + most) / 2, least, most}) {
          if (least <= shift && shift <= most) rivals.push_back((term.formula + shift) / stride);
        }
      }
    }
    if (rivals.empty()) continue;
    if (!is_guess_) compare(rivals);
    return remember({rivals[0], counts}, scale, series[0] - scale * counts[0]);
  }
  return std::nullopt;
}

void Fitter::compare(const std::vector<Formula>& rivals) {
  std::mt19937_64 random(rivals.size());
  ir::Ints sizes(sizes_.size());
  for (int point = 0; point < kPointsCompared && doubt_.empty(); ++point) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      const auto [least, most] = std::ranges::minmax(sizes_[i]);
      sizes[i] = least + static_cast<int64_t>(random() % (most - least + 1));
    }
    const auto differs = [&](const Formula& rival) {
      return rival.evaluate(sizes) != rivals[0].evaluate(sizes);
    };
    if (std::ranges::any_of(rivals, differs)) doubt_ = sizes;
  }
}

std::optional<RealFormula> Fitter::fit(const std::vector<double>& numbers) const {
  const std::vector<Term> terms = monomials(4);
  for (const bool has_offset : {false, true}) {
    for (const double root : {1.0, -1.0, 0.5, -0.5}) {
      for (const auto& [base, series] : terms) {
        const auto [low, high] = extremes_of(series);
        for (const double power : {1.0, -1.0}) {
          const auto x = [&](size_t i) { return std::pow(series[i], power); };
          const auto y = [&](size_t i) { return std::pow(numbers[i], 1 / root); };
          const double scale = has_offset ? (y(high) - y(low)) / (x(high) - x(low)) : y(high) / x(high);
          RealFormula formula{base, power, scale, has_offset ? y(low) - scale * x(low) : 0, root};
          if (reproduces(formula, series, numbers)) return formula;
        }
      }
    }
  }
  return std::nullopt;
}

}  // namespace gradplan::passes
