#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"

/// What is in memory when a well-formed plan needs the most.
namespace gradplan::plan {

/// The first launch during which the most arena bytes are alive.
struct Peak {
  int64_t launch = 0;
  std::vector<const Buffer*> buffers;  ///< Those arena buffers, largest first.
};
Peak peak_of(const Variant& variant);

/// The `count` largest tensors, state and inputs included, at the peak of the variant that needs the most.
/// Each is an indented line that starts with a newline, and gives its size, name, type and source.
std::string largest_at_peak(const Plan& plan, int count);

}  // namespace gradplan::plan
