#pragma once

#include <vector>

#include "plan/plan.h"

/// Facts about the stretches of a well-formed variant. Stretch 0 starts at the top, and stretch k at pause k.
namespace gradplan::plan {

/// The stretches that one call runs, from `first` to `last`. It stops at pause `last + 1`, if there is one.
struct Leg {
  int64_t first = 0;
  int64_t last = 0;

  bool holds(int64_t stretch) const { return first <= stretch && stretch <= last; }
};

inline int64_t last_stretch(const Variant& variant) { return std::ssize(variant.pauses); }
inline Leg whole_run(const Variant& variant) { return {0, last_stretch(variant)}; }

/// Where a stretch starts. The one after the last starts at the end of the launches.
int64_t first_launch(const Variant& variant, int64_t stretch);

/// Whether any of the leg's launches is a collective.
bool communicates(const Variant& variant, Leg leg);

/// For each state slot, input and output in turn, the stretch from which on a run needs its address: the
/// first that touches it, or else the last. Outputs are needed from the start.
std::vector<int64_t> first_stretches(const Plan& plan, const Variant& variant);

}  // namespace gradplan::plan
