#pragma once

#include <string>
#include <unordered_map>

#include "ir/ir.h"

namespace gradplan::passes {

/// Finds the scans that have the same operands and, op for op, the same body.
class EqualScans {
 public:
  /// The earliest such scan of the block that is being built, which may be `scan` itself.
  const ir::Op& first_like(const ir::Op& scan);

 private:
  std::unordered_map<const ir::Block*, std::unordered_map<std::string, const ir::Op*>> scans_;
};

}  // namespace gradplan::passes
