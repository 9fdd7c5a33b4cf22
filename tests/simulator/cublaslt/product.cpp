#include "tests/simulator/cublaslt/product.h"

#include <vector>

#include "tests/simulator/fault.h"

namespace gradplan::simulator {
namespace {

/// Calls `visit` with each element's offset in its region, in row-major order.
template <class Visit>
void for_each_element(const Matrices& matrices, Visit visit) {
  for (int64_t batch = 0; batch < matrices.batches; ++batch) {
    for (int64_t row = 0; row < matrices.rows; ++row) {
      for (int64_t column = 0; column < matrices.columns; ++column) {
        visit(matrices.place.offset + matrices.offset(batch, row, column));
      }
    }
  }
}

std::vector<float> gather(const Matrices& matrices, const char* name) {
  const Region& region = *matrices.place.region;
  std::vector<float> elements;
  for_each_element(matrices, [&](uint64_t offset) {
    if (!region.is_initialised<float>(offset)) {
      fault(FaultKind::uninitialised,
            "cublasLtMatmul: offset {} of {} was never written, or is also D or the workspace",
            offset - matrices.place.offset, name);
    }
    elements.push_back(region.load<float>(offset));
  });
  return elements;
}

void scribble_on_workspace(const Product& product) {
  if (product.workspace_bytes != 0)
    product.workspace.region->poison(product.workspace.offset, product.workspace_bytes);
}

std::vector<float> multiply(const Product& product, const std::vector<float>& a,
                            const std::vector<float>& b) {
  const int64_t m = product.d.rows;
  const int64_t n = product.d.columns;
  const int64_t k = product.a.columns;
  std::vector<float> sums(product.d.batches * m * n);
  for (int64_t row = 0; row < product.d.batches * m; ++row) {
    for (int64_t i = 0; i < k; ++i) {
      const float factor = a[row * k + i];
      const float* from = &b[(row / m * k + i) * n];
      for (int64_t column = 0; column < n; ++column) sums[row * n + column] += factor * from[column];
    }
  }
  return sums;
}

}  // namespace

// The outputs are poisoned before the inputs are read. That finds each overlap exactly, element by element,
// even where strided matrices interleave.
void run_product(const Product& product) {
  scribble_on_workspace(product);
  const std::vector<float> c = product.beta != 0 ? gather(product.c, "C") : std::vector<float>();
  Region& output = *product.d.place.region;
  for_each_element(product.d, [&](uint64_t offset) { output.poison(offset, sizeof(float)); });
  const std::vector<float> sums = multiply(product, gather(product.a, "A"), gather(product.b, "B"));

  size_t index = 0;
  for_each_element(product.d, [&](uint64_t offset) {
    if (output.is_initialised<float>(offset))
      fault(FaultKind::race, "cublasLtMatmul: the batches of D overlap");
    output.store(offset, product.alpha * sums[index] + (c.empty() ? 0 : product.beta * c[index]));
    ++index;
  });
  scribble_on_workspace(product);
  gather(product.d, "D");
}

}  // namespace gradplan::simulator
