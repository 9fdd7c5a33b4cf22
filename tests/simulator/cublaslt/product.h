#pragma once

#include <cstdint>

#include "tests/simulator/memory/device_memory.h"

namespace gradplan::simulator {

/// A batch of f32 matrices as a product sees them, after any transposition. Strides count elements.
struct Matrices {
  int64_t batches = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  Place place;

  /// From the first element to the end of the last.
  uint64_t span_bytes() const { return offset(batches - 1, rows - 1, columns - 1) + sizeof(float); }

  uint64_t offset(int64_t batch, int64_t row, int64_t column) const {
    return sizeof(float) *
           static_cast<uint64_t>(batch * batch_stride + row * row_stride + column * column_stride);
  }
};

/// d = alpha a b + beta c
struct Product {
  Matrices a;
  Matrices b;
  Matrices c;  ///< Not read if beta is 0.
  Matrices d;
  float alpha = 1;
  float beta = 0;
  Place workspace;
  uint64_t workspace_bytes = 0;
};

/// Computes the product and leaves the workspace uninitialised. Throws a Fault if an input is uninitialised,
/// or if an element of d or of the workspace is also something else.
void run_product(const Product& product);

}  // namespace gradplan::simulator
