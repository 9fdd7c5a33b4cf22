#pragma once

#include <string>

#include "plan/plan.h"

namespace gradplan::plan {

/// One HTML page that draws a well-formed plan's arena over time, and loads nothing else.
std::string report_html(const Plan& plan, const std::string& title);

}  // namespace gradplan::plan
