#pragma once

#include <string_view>

#include "ir/pauses.h"

namespace gradplan::ir {

/// Whether the text form leaves this attribute out when it is 0.
inline bool is_optional(const OpDef& def, std::string_view attribute) {
  return (&def == &kGrad && attribute == "cuts") || (&def == &kRead && attribute == "after") ||
         (&def == &kPause && attribute == "checks");
}

}  // namespace gradplan::ir
