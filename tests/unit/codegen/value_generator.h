#pragma once

#include <initializer_list>

#include "ir/ops.h"
#include "support/random.h"

namespace gradplan::test {

enum class Scale : uint8_t {
  small,
  large,  ///< With room for make_large_contraction().
  huge,   ///< Up to the largest valid tensor: only for compiling.
};

/// Builds random values backwards: it picks an op that can give the wanted type, and then makes its operands.
/// Every op's operands are in its domain. Each draw is a statement of its own, or is in braces, so that a
/// seed means the same whatever order a compiler evaluates arguments in.
class ValueGenerator {
 public:
  ValueGenerator(ir::Module& module, ir::Builder& builder, uint64_t seed, Scale scale);

  /// A value that is at most `depth` steps from sources and from values made before.
  ir::Value make(const TensorType& type, int64_t depth);
  /// A value that involves no floats, and so no rounding.
  ir::Value make_exact(const TensorType& type, int64_t depth);
  /// A product or convolution that is worth cutting into tiles, of operands at most one step from sources.
  ir::Value make_large_contraction();
  /// A convolution of any kind. From then on, most values that could be one are.
  ir::Value make_convolutions();
  ir::Value new_state(const TensorType& type);
  TensorType any_type();
  /// Offers a value for sharing.
  ir::Value keep(ir::Value value);
  const ir::Values& values() const { return values_; }

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_.below(high - low + 1));
  }
  bool chance(double probability) { return random_.uniform() < probability; }
  template <class Range>
  auto one_of(const Range& range) {
    return *(range.begin() + between(0, std::ssize(range) - 1));
  }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return one_of<std::initializer_list<T>>(choices);
  }
  ir::Ints permutation(int64_t rank);

 private:
  // Each rule gives null if it cannot make the type.
  using Rule = ir::Value (ValueGenerator::*)(const TensorType&, int64_t);
  ir::Value source(const TensorType& type);
  ir::Value shared(const TensorType& type, int64_t depth);
  ir::Value real_function(const TensorType& type, int64_t depth);
  ir::Value special_function(const TensorType& type, int64_t depth);
  ir::Value arithmetic(const TensorType& type, int64_t depth);
  ir::Value logic(const TensorType& type, int64_t depth);
  ir::Value choice(const TensorType& type, int64_t depth);
  ir::Value conversion(const TensorType& type, int64_t depth);
  ir::Value reduction(const TensorType& type, int64_t depth);
  ir::Value normalization(const TensorType& type, int64_t depth);
  ir::Value classification(const TensorType& type, int64_t depth);
  // value_generator_shapes.cpp
  ir::Value broadcast(const TensorType& type, int64_t depth);
  ir::Value reshape(const TensorType& type, int64_t depth);
  ir::Value transpose(const TensorType& type, int64_t depth);
  ir::Value slice(const TensorType& type, int64_t depth);
  ir::Value pad(const TensorType& type, int64_t depth);
  ir::Value concat(const TensorType& type, int64_t depth);
  ir::Value window(const TensorType& type, int64_t depth);
  ir::Value pool(const TensorType& type, int64_t depth);
  ir::Value resample(const TensorType& type, int64_t depth);
  ir::Value dot(const TensorType& type, int64_t depth);
  ir::Value convolution(const TensorType& type, int64_t depth);
  // value_generator_indexing.cpp
  ir::Value gather(const TensorType& type, int64_t depth);
  ir::Value scatter(const TensorType& type, int64_t depth);
  ir::Value sort(const TensorType& type, int64_t depth);
  ir::Value cumsum(const TensorType& type, int64_t depth);
  ir::Value attention(const TensorType& type, int64_t depth);
  ir::Value division(const TensorType& type, int64_t depth);
  ir::Value dense_constant(const TensorType& type);
  /// Mostly positions below `size`, which may be the same along some axes.
  ir::Value indices(const Shape& shape, int64_t size, int64_t depth);
  // value_generator_regions.cpp
  ir::Value scan(const TensorType& type, int64_t depth);
  ir::Value cond(const TensorType& type, int64_t depth);
  ir::Value steered_gradient(const TensorType& type, int64_t depth);
  /// What `body` makes with `arguments` on offer. Afterwards, only the new inputs and state stay on offer.
  ir::Values in_region(const ir::Values& arguments, const std::function<ir::Values()>& body);

  int64_t any_size();
  DType any_dtype();
  ir::Ints some_axes(int64_t rank, double probability);
  bool fits(const Shape& shape) const;
  /// Whether a contraction with axes of these sizes takes a suitable time.
  bool affords(const Shape& sizes);

  ir::Module& module_;
  ir::Builder& builder_;
  Random random_;
  int64_t max_elements_;
  int64_t min_products_ = 0;
  std::vector<DType> floats_;
  bool exact_ = false;
  bool favours_convolutions_ = false;
  ir::Values values_;
  int64_t inputs_ = 0;
};

}  // namespace gradplan::test
