#include "passes/lower/thin_products.h"

#include <map>

#include "ir/axes.h"
#include "ir/ops.h"

namespace gradplan::passes {
namespace {

using namespace ir;

constexpr int64_t kMaxThinTerms = 3;
constexpr int64_t kMinElements = 4096;

/// `x`, whose axes are `own`, with the axes `all`.
Value on_axes(Value x, const std::string& own, const std::string& all, const Shape& shape) {
  Ints order = axis_range(0, x.rank());
  std::ranges::sort(order, {}, [&](int64_t axis) { return all.find(own[axis]); });
  Ints places;
  for (const int64_t axis : order) places.push_back(position_of(all, own[axis]));
  return broadcast(transpose(x, order), shape, places);
}

}  // namespace

Value as_elementwise(const Op& dot) {
  const DotEquation equation = dot_equation(dot);
  std::map<char, int64_t> sizes;
  for (size_t i = 0; i < equation.lhs.size(); ++i) sizes[equation.lhs[i]] = dot.operands[0].shape()[i];
  for (size_t i = 0; i < equation.rhs.size(); ++i) sizes[equation.rhs[i]] = dot.operands[1].shape()[i];
  double points = 1;
  for (const auto& [letter, size] : sizes) points *= static_cast<double>(size);
  const auto elements = [](Value x) { return static_cast<double>(x.type().elements()); };
  // The products keep the order of the axes of the one tensor that is about as large as they are.
  std::string all = points == elements(dot.operands[0])   ? equation.lhs
                    : points == elements(dot.operands[1]) ? equation.rhs
                                                          : equation.result;
  const bool is_thin = points <= kMaxThinTerms * elements(dot.result()) ||
                       points == elements(dot.operands[0]) || points == elements(dot.operands[1]);
  if (!is_thin || points < kMinElements) return {};

  for (const auto& [letter, size] : sizes) {
    if (!contains(all, letter)) all += letter;
  }
  Shape shape;
  Ints summed;
  std::string kept;
  for (const char letter : all) {
    if (contains(equation.result, letter)) {
      kept += letter;
    } else {
      summed.push_back(std::ssize(shape));
    }
    shape.push_back(sizes[letter]);
  }
  if (!is_valid_shape(shape)) return {};
  const Value left = on_axes(dot.operands[0], equation.lhs, all, shape);
  const Value sums = reduce_sum(left * on_axes(dot.operands[1], equation.rhs, all, shape), summed);
  return on_axes(sums, kept, equation.result, dot.type().shape);
}

}  // namespace gradplan::passes
