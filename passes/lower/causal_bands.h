#pragma once

#include <optional>

#include "ir/ir.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// A long attention that is causal or has a banded mask, or its gradient, as a few bands of queries. Each
/// leaves out the keys that all of its queries have hidden. Nothing for any other op.
std::optional<ir::Values> in_causal_bands(const ir::Op& op, const Settings& settings);

}  // namespace gradplan::passes
