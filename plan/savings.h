#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"

/// What a well-formed plan does to save memory on its device.
namespace gradplan::plan {

/// Some of the state, by the bytes that it takes on one replica.
struct StateShare {
  int64_t tensors = 0;
  int64_t bytes = 0;
};

struct PlacedState {
  PlacedState(const Plan& plan, StateRole role);

  int64_t tensors = 0;
  StateShare sharded;
  StateShare on_host;
};

/// A line for each of sharding, moving and recomputing that the plan does, with its estimated cost.
std::vector<std::string> describe_savings(const Plan& plan);

}  // namespace gradplan::plan
