#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// A large `dot` as a sum of elementwise products, or null, if it has very few terms or is a matrix times a
/// vector. Such a product reuses nothing from registers, and in this form it fuses with its neighbours.
ir::Value as_elementwise(const ir::Op& dot);

}  // namespace gradplan::passes
