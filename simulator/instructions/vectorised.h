#pragma once

#include <functional>
#include <map>
#include <string>

#include "simulator/interpreter/kernel.h"

namespace gradplan::simulator {

/// A second handler for a common instruction, which computes all lanes at once with the host's vectors. A
/// test holds each to the results of the general handler.
struct VectorisedForm {
  Handler handler = nullptr;
  int source_count = 0;
  int result_bits = 0;
};

/// By the opcode with all its suffixes.
const std::multimap<std::string, VectorisedForm, std::less<>>& vectorised_forms();

}  // namespace gradplan::simulator
