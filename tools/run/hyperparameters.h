#pragma once

#include <map>
#include <string>

#include "plan/plan.h"
#include "runtime/io/host_tensor.h"
#include "tools/run/run.h"
#include "tools/run/run_record.h"

namespace gradplan::run {

using Hyperparameters = std::map<std::string, io::HostTensor>;

/// The value of each: from `--set`, or else as it was set for the loaded state, or else the plan's. Throws
/// UserError for a setting that torch.optim would refuse.
Hyperparameters choose_hyperparameters(const plan::Plan& plan, const Arguments& arguments,
                                       const RunRecord& loaded);

/// Makes the loaded record that of a run that trains with these values, and notes those that may surprise.
void record_hyperparameters(const plan::Plan& plan, const Arguments& arguments, const Hyperparameters& values,
                            RunRecord& record);

}  // namespace gradplan::run
