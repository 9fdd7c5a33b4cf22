#pragma once

#include "plan/plan.h"

/// How replicas compare their plans. It leaves out what may differ from one machine to the next
/// without changing a result: paths, first values and the number of threads.
namespace gradplan::runtime {

/// Of the state, the code, and each variant's checks, launches and collectives.
uint64_t plan_fingerprint(const plan::Plan& plan);

}  // namespace gradplan::runtime
