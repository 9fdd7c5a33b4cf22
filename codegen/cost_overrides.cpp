#include "codegen/cost_overrides.h"

#include "support/error.h"

namespace gradplan::codegen {

void CostOverrides::apply(passes::TargetTraits& traits) {
  apply("small_work", traits.small_work);
  apply("byte_time", traits.byte_time);
  apply("launch_time", traits.launch_time);
  apply("cache_bytes", traits.cache_bytes);
  apply("host_slowdown", traits.host_slowdown);
  apply("parked_bytes", traits.effort_without_budget.parked_bytes);
  apply("min_winograd_gain", traits.min_winograd_gain);
  apply("min_winograd_channels", traits.min_winograd_channels);
  apply("min_band_rows", traits.min_band_rows);
  apply("min_narrowed_bytes", traits.min_narrowed_bytes);
  apply("min_table_rows", traits.min_table_rows);
  apply("min_placed_parts", traits.min_placed_parts);
  apply("chunk_overhead", traits.effort_without_budget.chunk_overhead);
  apply("recompute_price", traits.effort_without_budget.recompute_price);
  apply("recompute_share", traits.effort_without_budget.recompute_share);
  apply("min_saved_bytes", traits.effort_without_budget.min_bytes);
  apply("cuts_finely", traits.effort_without_budget.cuts_finely);
  apply("nests_scans", traits.effort_without_budget.nests_scans);
}

void CostOverrides::check_all_applied() const {
  if (!left_.empty()) user_error("this target has no cost trait '{}'", left_.begin()->first);
}

}  // namespace gradplan::codegen
