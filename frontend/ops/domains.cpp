#include "frontend/ops/domains.h"

#include "ir/conditions.h"

namespace gradplan::ops {

void require_probability(const std::string& what, Value x) {
  const Value is_not_negative = ir::ge(x, 0.0);
  ir::require(is_not_negative & ir::le(x, 1.0), what + " must be from 0 to 1, but is {}", x);
}

void require_non_negative(const std::string& what, Value x) {
  ir::require(ir::ge(x, 0.0), what + " must be at least 0, but is {}", x);
}

void require_positive(const std::string& what, Value x) {
  ir::require(ir::gt(x, 0.0), what + " must be above 0, but is {}", x);
}

}  // namespace gradplan::ops
