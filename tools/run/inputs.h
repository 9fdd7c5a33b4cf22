#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/io/tensor_file.h"
#include "runtime/plan/plan.h"
#include "tools/run/run.h"

namespace gradplan::run {

/// One for each of an entry's input slots. Empty where none was given and the entry never reads it.
using Sources = std::vector<std::optional<io::StoredTensor>>;

/// Refuses an `--input` or `--set` name that means nothing to the plan. Another entry's input is let through,
/// so that one list of inputs serves every entry.
void check_names(const plan::Plan& plan, const Arguments& arguments);

/// Opens what the entry needs, and checks that every value converts to its slot's dtype.
Sources open_inputs(const plan::Entry& entry, const Arguments& arguments);

/// The value of every hyperparameter: from `--set`, or else the plan's.
std::map<std::string, io::HostTensor> hyperparameter_values(const plan::Plan& plan,
                                                            const Arguments& arguments);

}  // namespace gradplan::run
