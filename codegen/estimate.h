#pragma once

#include "passes/target_traits.h"
#include "plan/plan.h"

/// The model of passes/cost.h, applied to a variant's launches.
namespace gradplan::codegen {

struct StepTime {
  StepTime(const plan::Variant& variant, int64_t replicas, const passes::TargetTraits& traits);

  double total = 0;
  plan::Estimate shares;
};

}  // namespace gradplan::codegen
