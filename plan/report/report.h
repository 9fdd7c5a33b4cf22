#pragma once

#include <string>

#include "plan/plan.h"

/// What `gradplan inspect` says about a well-formed plan.
namespace gradplan::plan {

/// "train batch=64"
std::string title_of(const Entry& entry, const Variant& variant);

/// Both end in a newline. docs/compiling.md lists the JSON's keys.
std::string report_json(const Plan& plan);
std::string report_text(const Plan& plan);

/// One HTML page that draws the arena over time, and loads nothing else.
std::string report_html(const Plan& plan, const std::string& title);

}  // namespace gradplan::plan
