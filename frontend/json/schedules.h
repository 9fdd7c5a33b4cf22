#pragma once

#include "frontend/json/field.h"
#include "frontend/ops/schedules.h"

namespace gradplan::frontend {

/// An optimizer's `schedule`. Throws UserError.
ops::Schedule read_schedule(const Field& field);

}  // namespace gradplan::frontend
