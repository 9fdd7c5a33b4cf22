#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "support/tensor_type.h"

namespace gradplan::io {

/// How a file stores one element. Files have more types than plans do.
struct Encoding {
  enum class Kind : uint8_t { boolean, unsigned_integer, signed_integer, ieee_float, bfloat };
  Kind kind = Kind::ieee_float;
  int64_t bytes = 4;
  bool big_endian = false;

  bool operator==(const Encoding&) const = default;
};

Encoding encoding_of(DType dtype);
/// "i16", "f64", "bool"
std::string encoding_name(const Encoding& encoding);

/// Whether stored elements can be used as they lie. Booleans cannot: kernels rely on their being 0 or 1.
inline bool is_native(const Encoding& encoding, DType dtype) {
  return encoding == encoding_of(dtype) && dtype != DType::boolean;
}

/// Whether `to` takes every value that `from` can hold, so that convert() cannot fail.
bool always_converts(const Encoding& from, DType to);

/// Converts `count` elements; neither side needs alignment. Floats round to the nearest float, but may not
/// overflow. Every other conversion must be exact. Stops at the first element that fails and returns its
/// index.
std::optional<int64_t> convert(const std::byte* from, const Encoding& encoding, int64_t count, std::byte* to,
                               DType dtype);

/// One element, rounded to a double. A NaN loses its sign, which means nothing and would print as "-nan".
double element_value(const std::byte* element, const Encoding& encoding);
/// One element, with enough digits to tell it from its neighbours.
std::string element_text(const std::byte* element, const Encoding& encoding);

}  // namespace gradplan::io
