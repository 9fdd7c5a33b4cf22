#pragma once

#include <string>

#include "frontend/ops/ops.h"

/// Checks of data, which are made when the step runs. `what` names it in the message. NaN fails each.
namespace gradplan::ops {

void require_probability(const std::string& what, Value x);
void require_non_negative(const std::string& what, Value x);
void require_positive(const std::string& what, Value x);

}  // namespace gradplan::ops
