#include "simulator/cublaslt/product.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

#include "simulator/driver/settings.h"
#include "simulator/fault.h"
#include "simulator/instructions/float_bits.h"

namespace gradplan::simulator {
namespace {

// The product is computed in tiles of this many rows and columns.
constexpr int64_t kTileRows = 16;
constexpr int64_t kTileColumns = 4;

int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

/// Matrices on the host, by columns, and padded with zeros to whole tiles.
class Dense {
 public:
  Dense() = default;
  explicit Dense(const Matrices& shape)
      : rows_(round_up(shape.rows, kTileRows)),
        columns_(round_up(shape.columns, kTileColumns)),
        elements_(shape.batches * rows_ * columns_) {}

  float& operator()(int64_t batch, int64_t row, int64_t column) {
    return elements_[(batch * columns_ + column) * rows_ + row];
  }
  std::vector<float>& elements() { return elements_; }

 private:
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  std::vector<float> elements_;
};

/// Calls `visit` with each element's offset in its region, and its batch, row and column.
template <class Visit>
void for_each_element(const Matrices& matrices, Visit visit) {
  for (int64_t batch = 0; batch < matrices.batches; ++batch) {
    for (int64_t column = 0; column < matrices.columns; ++column) {
      for (int64_t row = 0; row < matrices.rows; ++row)
        visit(matrices.place.offset + matrices.offset(batch, row, column), batch, row, column);
    }
  }
}

bool is_initialised(const Matrices& matrices, uint64_t offset) {
  return holds_element(*matrices.place.region, offset, matrices.element);
}

Dense gather(const Matrices& matrices, const char* name) {
  const Region& region = *matrices.place.region;
  Dense dense(matrices);
  for_each_element(matrices, [&](uint64_t offset, int64_t batch, int64_t row, int64_t column) {
    if (!is_initialised(matrices, offset)) {
      fault(FaultKind::uninitialised,
            "cublasLtMatmul: offset {} of {} was never written, or is also D or the workspace",
            offset - matrices.place.offset, name);
    }
    dense(batch, row, column) = load_element(region, offset, matrices.element);
  });
  return dense;
}

Dense gather_factor(const Matrices& matrices, const char* name, FactorRounding rounding) {
  Dense dense = gather(matrices, name);
  if (rounding == FactorRounding::none) return dense;
  for (float& element : dense.elements()) {
    const auto bits = std::bit_cast<uint32_t>(element);
    element = std::bit_cast<float>(rounding == FactorRounding::tf32 ? round_to_tf32(bits)
                                                                    : round_to_bf16(bits) << 16);
  }
  return dense;
}

void scribble_on_workspace(const Product& product) {
  if (product.workspace_bytes != 0)
    product.workspace.region->poison(product.workspace.offset, product.workspace_bytes);
}

void multiply_tile(Dense& a, Dense& b, Dense& sums, int64_t depth, int64_t batch, int64_t row,
                   int64_t column) {
  using Eight = float __attribute__((vector_size(32)));
  Eight tile[kTileColumns][kTileRows / 8] = {};
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t i = 0; i < kTileRows / 8; ++i) {
      Eight from_a;
      std::memcpy(&from_a, &a(batch, row + 8 * i, k), sizeof(from_a));
      for (int64_t j = 0; j < kTileColumns; ++j) tile[j][i] += from_a * b(batch, k, column + j);
    }
  }
  for (int64_t j = 0; j < kTileColumns; ++j)
    std::memcpy(&sums(batch, row, column + j), tile[j], sizeof(tile[j]));
}

Dense multiply(const Product& product) {
  Dense a = gather_factor(product.a, "A", product.rounding);
  Dense b = gather_factor(product.b, "B", product.rounding);
  Dense sums(product.d);
  for (int64_t batch = 0; batch < product.d.batches; ++batch) {
    for (int64_t row = 0; row < product.d.rows; row += kTileRows) {
      for (int64_t column = 0; column < product.d.columns; column += kTileColumns)
        multiply_tile(a, b, sums, product.a.columns, batch, row, column);
    }
  }
  return sums;
}

float activate(Activation activation, float x) {
  if (activation == Activation::none) return x;
  // What the real library makes of NaN here is not documented. This hides it, as `max` on a GPU does.
  if (activation == Activation::relu) return x > 0 ? x : 0;
  const double scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return static_cast<float>(0.5 * x * (1 + std::tanh(scale * (x + 0.044715 * x * x * x))));
}

}  // namespace

// The outputs are poisoned before the inputs are read. That finds each overlap exactly, element by element,
// even where strided matrices interleave.
void run_product(const Product& product) {
  const Matrices& d = product.d;
  scribble_on_workspace(product);
  Dense c = product.beta != 0 ? gather(product.c, "C") : Dense();
  Region& output = *d.place.region;
  for_each_element(d, [&](uint64_t offset, auto...) { output.poison(offset, d.element_bytes()); });
  Dense bias = product.bias ? gather(*product.bias, "the bias") : Dense();
  Dense sums = multiply(product);

  for_each_element(d, [&](uint64_t offset, int64_t batch, int64_t row, int64_t column) {
    if (is_initialised(d, offset)) fault(FaultKind::race, "cublasLtMatmul: the batches of D overlap");
    float value = product.alpha * sums(batch, row, column);
    if (product.beta != 0) value += product.beta * c(batch, row, column);
    if (product.bias) value += bias(batch, row, 0);
    if (product.is_wrong) value = spoiled(value, column * d.rows + row);
    store_element(output, offset, d.element, activate(product.activation, value));
  });
  scribble_on_workspace(product);
  if (product.workspace.region == &output) gather(d, "D");
}

}  // namespace gradplan::simulator
