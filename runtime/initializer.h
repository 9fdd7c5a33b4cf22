#pragma once

#include <cstdint>

#include "runtime/io/host_tensor.h"
#include "support/state.h"

namespace gradplan::runtime {

/// A variable's first value. It depends on the variable and the seed alone: not on the target, the layout or
/// the other variables. A StateRole::seed variable gets the seed itself.
io::HostTensor initial_value(const StateVariable& variable, uint64_t seed);
/// The same, a part at a time.
io::ElementSource initial_elements(const StateVariable& variable, uint64_t seed);

}  // namespace gradplan::runtime
