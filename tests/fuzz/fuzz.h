#pragma once

#include "support/shared_bytes.h"

namespace gradplan::fuzz {

/// Each target defines this. It throws UserError if its parser refuses the input; any other exception is a
/// finding.
void exercise(const SharedBytes& input);

}  // namespace gradplan::fuzz
