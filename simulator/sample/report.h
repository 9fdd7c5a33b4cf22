#pragma once

#include <nlohmann/json.hpp>

#include "simulator/sample/counters.h"

namespace gradplan::simulator {

/// The counters as docs/simulator.md describes them.
nlohmann::ordered_json report(const Kernel& kernel, const Counters& counters);

}  // namespace gradplan::simulator
