#pragma once

#include "support/error.h"

namespace gradplan::ir {

/// An op whose operands or attributes break its rules. That is the user's fault only if they wrote the op.
class InvalidOp : public UserError {
 public:
  using UserError::UserError;
};

}  // namespace gradplan::ir
