#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"

/// Which lines of the user's source a well-formed variant spends its memory and its recomputation on.
namespace gradplan::plan {

/// "model.py:12", or the node's name if the origin has no line.
std::string source_line(const Location& origin);

struct LineShare {
  std::string source;  ///< As source_line() gives it.
  int64_t amount = 0;
  int64_t parts = 0;
  int64_t largest = 0;  ///< The index of the part with the most.
};

/// The bytes of the arena buffers that are alive at the peak, largest share first.
std::vector<LineShare> peak_by_line(const Variant& variant);

/// A step's recomputed operations, largest share first. The parts are launches.
std::vector<LineShare> recomputation_by_line(const Variant& variant);

}  // namespace gradplan::plan
