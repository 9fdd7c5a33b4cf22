#pragma once

#include <cstdint>
#include <string>

#include "support/error.h"

namespace gradplan {

/// A memory budget that the compiler cannot meet.
class BudgetError : public UserError {
 public:
  BudgetError(const std::string& message, int64_t minimum_bytes)
      : UserError(message), minimum_bytes_(minimum_bytes) {}

  /// The smallest budget that compiles.
  int64_t minimum_bytes() const { return minimum_bytes_; }

 private:
  int64_t minimum_bytes_;
};

}  // namespace gradplan
