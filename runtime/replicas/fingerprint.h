#pragma once

#include "plan/plan.h"

/// Hashes by which replicas compare their plans. They leave out what may differ from one machine to the next
/// without changing a result: paths, first values and the number of threads.
namespace gradplan::runtime {

/// Of the state's names, types and layouts.
uint64_t state_fingerprint(const plan::Plan& plan);

/// Of that, the variant's checks, and its collectives with what they carry.
uint64_t exchange_fingerprint(const plan::Plan& plan, const plan::Variant& variant);

/// Of all that, for every variant, and of the code and the launches.
uint64_t plan_fingerprint(const plan::Plan& plan);

}  // namespace gradplan::runtime
