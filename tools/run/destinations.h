#pragma once

#include "runtime/io/checkpoint.h"
#include "tools/run/run.h"

namespace gradplan::run {

/// Finds out now, and not after hours, that a result cannot be written or would replace something else.
void check_destinations(const Arguments& arguments, const io::Checkpoint& loaded);

}  // namespace gradplan::run
