#include "support/tensor_type.h"

#include <array>
#include <functional>
#include <numeric>

namespace gradplan {
namespace {

struct DTypeInfo {
  std::string_view name;
  int64_t bytes;
};

// In the order of DType.
constexpr std::array<DTypeInfo, 8> kDTypes{
    {{"f32", 4}, {"f64", 8}, {"bf16", 2}, {"i64", 8}, {"i32", 4}, {"u8", 1}, {"bool", 1}, {"f16", 2}}};

}  // namespace

std::string_view to_string(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).name; }

int64_t byte_size(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).bytes; }

std::optional<DType> parse_dtype(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::vector<std::string> dtype_names() {
  std::vector<std::string> names;
  names.reserve(kDTypes.size());
  for (const DTypeInfo& info : kDTypes) names.emplace_back(info.name);
  return names;
}

bool is_valid_shape(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size <= 0 || size > kMaxElements / count) return false;
    count *= size;
  }
  return true;
}

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::vector<int64_t> row_major_strides(const Shape& shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (const int64_t size : shape) text += (text.size() > 1 ? "," : "") + std::to_string(size);
  return text + "]";
}

std::string to_string(const TensorType& type) {
  return std::string(to_string(type.dtype)) + to_string(type.shape);
}

}  // namespace gradplan
