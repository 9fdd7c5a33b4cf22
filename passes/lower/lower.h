#pragma once

#include "ir/ir.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// Leaves only what code generation takes: each composite becomes its body, each `cond` a `select`, no region
/// holds a check, and each `conv_input_grad` has a stride of 1. Where the target's traits ask for it,
/// attention becomes its parts, and convolutions read their weights from copies with the channels innermost.
/// Needs every `grad` expanded, since a body has the composite's value but not its derivative.
void lower(ir::Function& function, const Settings& settings);

}  // namespace gradplan::passes
