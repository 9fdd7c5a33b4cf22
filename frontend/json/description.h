#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/ir.h"

namespace gradplan::frontend {

/// Values that replace those of a description's `sizes`. The first of each list is the main one.
using SizeOverrides = std::vector<std::pair<std::string, std::vector<int64_t>>>;

/// Turns a model description (docs/description-format.md) into a verified module whose `grad` ops are not yet
/// expanded. Each entry has one function for each distinct list of input types that the combinations of
/// `sizes` give it, the main one first. `file` names the text in locations. Throws UserError.
ir::Module read_description(std::string_view text, const std::string& file, const SizeOverrides& sizes);

}  // namespace gradplan::frontend
