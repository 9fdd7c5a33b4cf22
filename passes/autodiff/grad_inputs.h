#pragma once

#include <unordered_set>

#include "ir/ir.h"

namespace gradplan::passes {

/// The values that some `grad` differentiates by, or cuts at. They are meant by identity, so no copy can
/// stand for one.
using GradInputs = std::unordered_set<ir::Value, ir::Value::Hash>;
GradInputs find_grad_inputs(const ir::Function& function);
/// Whether a gradient is taken by `value`, or by a value that it is a reshape of.
bool is_grad_input(const GradInputs& inputs, ir::Value value);

}  // namespace gradplan::passes
