#pragma once

#include <cstdint>
#include <string>

#include "tests/unit/codegen/reference.h"

namespace gradplan::test {

/// A random program with two sizes that change.
class VaryingProgram {
 public:
  explicit VaryingProgram(uint64_t seed);

  /// At sizes that the padded form was not made from.
  const std::string& exact() const { return exact_; }
  /// Its outputs are cut to their exact shapes. It is empty if padding was refused.
  const std::string& padded() const { return padded_; }
  /// The same call for the padded form: the inputs' padding holds NaN, or an index far out of range.
  Reference padded(Reference reference) const;

 private:
  std::string exact_;
  std::string padded_;
  ir::Ints sizes_;
  std::map<std::string, TensorType> bounds_;  ///< Of the inputs.
};

}  // namespace gradplan::test
