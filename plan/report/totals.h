#pragma once

#include "plan/plan.h"

namespace gradplan::plan {

/// What one step of a variant does. A launch counts as often as it runs, and a sum stops at INT64_MAX.
struct StepTotals {
  StepTotals(const Plan& plan, const Variant& variant);

  int64_t launches = 0;
  int64_t flops = 0;
  int64_t recomputed_flops = 0;
  int64_t moved_bytes = 0;
  int64_t streams = 0;
  int64_t waits = 0;
  int64_t collectives = 0;
  int64_t copied_bytes = 0;  ///< To and from the host.
  int64_t sent_bytes = 0;    ///< By one replica.
};

}  // namespace gradplan::plan
