#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// A `scan` that adds up a product with few terms, as a recurrent layer's backward pass does for its weight,
/// reads and writes the whole sum in each trip. This stacks the small operands instead, and does one product
/// after the loop.
void stack_products(ir::Function& function);

}  // namespace gradplan::passes
