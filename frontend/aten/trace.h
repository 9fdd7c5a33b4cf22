#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/ir.h"

/// Reads the traces that the Python package captures from PyTorch: JSON lists of ATen operators, with the
/// types of their results. The format is private to the two, and is never stored.
///
/// A random operator may have the argument "seeds", a list of i64 scalars, and then draws from those alone. A
/// recurrent one takes a seed for each dropout between its layers, and any other takes one. A `grad` may have
/// "cuts", which are those of ir::grad_with_cuts().
namespace gradplan::aten {

/// A function for each entry. An input, output or state with no elements is left out. Throws UserError, at
/// the user's line, for an operator or an argument that cannot be compiled.
ir::Module read_trace(std::string_view json);

/// The operators that a trace may hold, such as "aten.relu.default", in order.
std::vector<std::string> operator_names();

}  // namespace gradplan::aten
