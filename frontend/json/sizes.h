#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "support/error.h"

namespace gradplan::frontend {

using Sizes = std::map<std::string, int64_t>;

/// Whether an expression can use this name.
bool is_size_name(std::string_view name);

/// The value of an expression such as "2*width+1": whole numbers and sizes, joined by + - * and /, which must
/// divide exactly. Throws UserError.
int64_t evaluate_size(std::string_view expression, const Sizes& sizes, const Location& location);

}  // namespace gradplan::frontend
