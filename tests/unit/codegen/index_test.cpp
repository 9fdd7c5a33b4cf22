// Index arithmetic simplifies as it builds. Each result is compared with plain integers at every point.

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "codegen/kernel/expr.h"

namespace gradplan::codegen {
namespace {

using ir::Ints;

int64_t divide_down(int64_t value, int64_t divisor) {
  return static_cast<int64_t>(std::floor(static_cast<double>(value) / static_cast<double>(divisor)));
}

int64_t modulo(int64_t value, int64_t divisor) { return (value % divisor + divisor) % divisor; }

int64_t evaluate(const Index& index, const Ints& point) {
  int64_t sum = index.constant;
  for (const auto& [atom, coefficient] : index.terms) {
    if (atom->kind == Expr::Kind::axis) {
      sum += coefficient * point[atom->number];
    } else {
      const auto operation = atom->kind == Expr::Kind::quotient ? divide_down : modulo;
      sum += coefficient * operation(evaluate(atom->indices[0], point), atom->number);
    }
  }
  return sum;
}

/// An index, and what it must equal.
struct Sample {
  Index index;
  std::function<int64_t(const Ints&)> value;
};

class IndexArithmetic : public testing::Test {
 protected:
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }

  /// Small numbers with many common factors, so that the simplifications apply.
  int64_t factor() { return Ints{1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 24}[between(0, 10)]; }

  Sample quotient(const Sample& x, int64_t divisor) {
    return {pool_.quotient(x.index, divisor),
            [=](const Ints& at) { return divide_down(x.value(at), divisor); }};
  }

  Sample remainder(const Sample& x, int64_t divisor) {
    return {pool_.remainder(x.index, divisor), [=](const Ints& at) { return modulo(x.value(at), divisor); }};
  }

  Sample sample(int depth) {
    if (depth == 0) {
      const int64_t axis = between(0, 2);
      return {pool_.axis(axis, extents_[axis]), [axis](const Ints& at) { return at[axis]; }};
    }
    const Sample x = sample(depth - 1);
    const int64_t choice = between(0, 3);
    if (choice < 2) return choice == 0 ? quotient(x, factor()) : remainder(x, factor());
    const Sample y = sample(static_cast<int>(between(0, depth - 1)));
    const int64_t scale = between(0, 3) == 0 ? -factor() : factor();
    const int64_t offset = choice == 2 ? 0 : between(-9, 9);
    return {x.index * scale + y.index + offset,
            [=](const Ints& at) { return x.value(at) * scale + y.value(at) + offset; }};
  }

  void for_each_sample(const std::function<void(const Sample&)>& visit) {
    for (int trial = 0; trial < 1500 && !HasFailure(); ++trial) {
      SCOPED_TRACE(trial);
      for (int64_t& extent : extents_) extent = between(1, 6);
      visit(sample(trial % 5));
    }
  }

  void expect_right(const Sample& x) const {
    const Range range = x.index.range();
    ir::for_each_index(extents_, [&](const Ints& at) {
      const int64_t value = x.value(at);
      ASSERT_EQ(evaluate(x.index, at), value);
      ASSERT_TRUE(range.low <= value && value <= range.high);
    });
  }

  ExprPool pool_;
  Ints extents_{1, 1, 1};
  std::mt19937_64 random_{1};
};

TEST_F(IndexArithmetic, QuotientsRoundDownAndRemaindersAreNeverNegative) {
  for_each_sample([&](const Sample& x) {
    expect_right(quotient(x, factor()));
    expect_right(remainder(x, factor()));
  });
}

TEST_F(IndexArithmetic, DotIsTheSumOfProducts) {
  for_each_sample([&](const Sample& x) {
    const int64_t inner = factor();
    const int64_t middle = factor();
    const Sample rows = quotient(x, inner);
    const std::vector<Sample> digits{quotient(rows, middle), remainder(rows, middle), remainder(x, inner)};
    for (const Ints& strides :
         {Ints{middle * inner, inner, 1}, Ints{factor(), inner * 2, 2}, Ints{1, factor(), 0}}) {
      expect_right(
          {pool_.dot({digits[0].index, digits[1].index, digits[2].index}, strides), [&](const Ints& at) {
             return digits[0].value(at) * strides[0] + digits[1].value(at) * strides[1] +
                    digits[2].value(at) * strides[2];
           }});
    }
  });
}

TEST_F(IndexArithmetic, InRangeFoldsOnlyWhatHoldsEverywhere) {
  int folded = 0;
  for_each_sample([&](const Sample& x) {
    const int64_t bound = factor();
    const Expr* test = pool_.in_range(x.index, bound);
    const bool is_constant = test->kind == Expr::Kind::constant;
    folded += is_constant ? 1 : 0;
    ir::for_each_index(extents_, [&](const Ints& at) {
      const int64_t tested = is_constant ? 0 : evaluate(test->indices[0], at);
      ASSERT_EQ(is_constant ? test->value.integer != 0 : tested >= 0 && tested < test->number,
                x.value(at) >= 0 && x.value(at) < bound);
    });
  });
  EXPECT_GT(folded, 0);
}

TEST_F(IndexArithmetic, SubstitutionComposes) {
  for_each_sample([&](const Sample& x) {
    Substitution substitution(pool_);
    std::vector<Sample> axes;
    for (const int64_t extent : extents_) {
      axes.push_back(remainder(sample(1), extent));
      substitution.axes.push_back(axes.back().index);
    }
    expect_right({substitution(x.index), [&](const Ints& at) {
                    return x.value({axes[0].value(at), axes[1].value(at), axes[2].value(at)});
                  }});
  });
}

TEST_F(IndexArithmetic, AReshapeLeavesNoDivisionInAnAddress) {
  const Index row = pool_.axis(0, 5);
  const Index column = pool_.axis(1, 12);
  const Index flat = row * 12 + column;
  EXPECT_EQ(pool_.quotient(flat, 12), row);
  EXPECT_EQ(pool_.remainder(flat, 12), column);
  const Index rows = pool_.quotient(flat, 5);
  EXPECT_EQ(
      pool_.dot({pool_.quotient(rows, 4), pool_.remainder(rows, 4), pool_.remainder(flat, 5)}, {20, 5, 1}),
      flat);
}

TEST_F(IndexArithmetic, TheRangeOfAnAffineIndexIsExact) {
  const Range range = (pool_.axis(0, 4) * 3 - pool_.axis(1, 5) * 2 + 1).range();
  EXPECT_EQ(range.low, -7);
  EXPECT_EQ(range.high, 10);
}

}  // namespace
}  // namespace gradplan::codegen
