#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gradplan {

/// A `boolean` is stored as one byte that holds 0 or 1. Plan files hold these numbers, so add at the end.
enum class DType : uint8_t { f32, f64, bf16, i64, i32, u8, boolean, f16 };

std::string_view to_string(DType dtype);
std::optional<DType> parse_dtype(std::string_view name);
std::vector<std::string> dtype_names();
int64_t byte_size(DType dtype);
/// A float of 16 bits. Values are stored in these types, and computed with in f32.
inline bool is_narrow(DType dtype) { return dtype == DType::bf16 || dtype == DType::f16; }
inline bool is_float(DType dtype) { return dtype == DType::f32 || dtype == DType::f64 || is_narrow(dtype); }
inline bool is_integer(DType dtype) {
  return dtype == DType::i64 || dtype == DType::i32 || dtype == DType::u8;
}

using Shape = std::vector<int64_t>;

/// The most elements in one tensor. It leaves room to add up byte sizes without overflow.
constexpr int64_t kMaxElements = int64_t{1} << 48;

/// Whether every size is positive and their product is at most kMaxElements.
bool is_valid_shape(const Shape& shape);
int64_t element_count(const Shape& shape);
/// Strides in elements.
std::vector<int64_t> row_major_strides(const Shape& shape);
/// "[64,28,28]"
std::string to_string(const Shape& shape);

struct TensorType {
  DType dtype = DType::f32;
  Shape shape;

  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t elements() const { return element_count(shape); }
  int64_t bytes() const { return elements() * byte_size(dtype); }
  bool operator==(const TensorType&) const = default;
};

/// "f32[64,10]"
std::string to_string(const TensorType& type);

inline int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
inline int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

}  // namespace gradplan
