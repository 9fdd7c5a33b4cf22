#pragma once

#include <map>
#include <optional>
#include <vector>

#include "ir/attributes.h"
#include "support/formula.h"

namespace gradplan::passes {

/// What one integer is in each sample of a step. The samples differ in their sizes alone.
using Series = ir::Ints;

bool is_fixed(const Series& series);

/// (scale * base^power + offset)^root
struct RealFormula {
  Formula base;
  double power = 1;
  double scale = 1;
  double offset = 0;
  double root = 1;
};

/// Finds the formulas behind series. Shapes follow from sizes by few forms: products, sums, and the quotients
/// of strides. Each formula that it finds may be a part of later ones.
class Fitter {
 public:
  /// With few samples nearly anything would fit, so `is_guess` allows only the likeliest forms.
  explicit Fitter(bool is_guess = false) : is_guess_(is_guess) {}

  /// The series becomes the next size.
  void add_size(const Series& series);
  std::optional<Formula> fit(const Series& series);
  std::optional<RealFormula> fit(const std::vector<double>& numbers) const;

  /// Sizes at which a sample would tell two formulas apart that both fit. It is empty if there are none.
  const ir::Ints& doubt() const { return doubt_; }

 private:
  struct Term {
    Formula formula;
    Series series;
  };

  std::optional<Formula> as_product(const Series& series, size_t atoms) const;
  std::optional<Formula> as_affine(const Series& series);
  std::optional<Formula> as_sum(const Series& series);
  std::optional<Formula> as_quotient(const Series& series);
  /// Products of up to so many atoms, the simplest first.
  std::vector<Term> monomials(int degree) const;
  /// Gives scale * term + offset, and keeps it as an atom.
  Formula remember(const Term& term, int64_t scale, int64_t offset);
  void compare(const std::vector<Formula>& rivals);

  bool is_guess_;
  std::vector<Series> sizes_;
  std::vector<Term> atoms_;
  std::map<Series, Formula> known_;
  ir::Ints doubt_;
};

}  // namespace gradplan::passes
