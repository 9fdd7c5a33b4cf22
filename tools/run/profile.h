#pragma once

#include <string>
#include <string_view>

#include "plan/plan.h"

namespace gradplan::run {

/// A table of where a step's time goes, from the trace of a run on so many threads. For a plan for the CPU,
/// this measures the machine's limits.
std::string profile_text(const plan::Plan& plan, std::string_view trace_json, int threads);

}  // namespace gradplan::run
