#pragma once

#include "codegen/kernel/expr.h"
#include "ir/ops.h"

namespace gradplan::codegen {

/// A convolution or a gradient of one, as its op has it. A stage's loops no longer show this, and a library
/// must be told.
struct ConvolutionForm {
  const ir::OpDef* op = nullptr;
  ir::ConvGeometry geometry;
  std::array<Shape, 3> shapes;  ///< Of the two operands and the result.
  /// Each operand's element, over axes that are numbered as its own.
  std::array<const Expr*, 2> elements{};
};

}  // namespace gradplan::codegen
