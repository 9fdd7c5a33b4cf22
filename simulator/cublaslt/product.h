#pragma once

#include <cstdint>
#include <optional>

#include "simulator/memory/device_memory.h"
#include "simulator/memory/elements.h"

namespace gradplan::simulator {

/// A batch of matrices as a product sees them, after any transposition. Strides count elements.
struct Matrices {
  int64_t batches = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  Element element = Element::f32;
  Place place;

  uint32_t element_bytes() const { return element == Element::f32 ? 4 : 2; }

  /// From the first element to the end of the last.
  uint64_t span_bytes() const { return offset(batches - 1, rows - 1, columns - 1) + element_bytes(); }

  uint64_t offset(int64_t batch, int64_t row, int64_t column) const {
    return element_bytes() *
           static_cast<uint64_t>(batch * batch_stride + row * row_stride + column * column_stride);
  }
};

/// What the elements of a and b are rounded to before they are multiplied.
enum class FactorRounding : uint8_t { none, tf32, bf16 };

enum class Activation : uint8_t { none, relu, gelu };

/// d = activation(alpha a b + beta c + bias), summed in f32.
struct Product {
  Matrices a;
  Matrices b;
  Matrices c;  ///< Not read if beta is 0.
  Matrices d;
  std::optional<Matrices> bias;  ///< One column, which is added to each of d's.
  FactorRounding rounding = FactorRounding::none;
  Activation activation = Activation::none;
  bool is_wrong = false;
  float alpha = 1;
  float beta = 0;
  Place workspace;
  uint64_t workspace_bytes = 0;
};

/// Computes the product and leaves the workspace uninitialised. Throws a Fault if an input is uninitialised,
/// or if an element of d or of the workspace is also something else.
void run_product(const Product& product);

}  // namespace gradplan::simulator
