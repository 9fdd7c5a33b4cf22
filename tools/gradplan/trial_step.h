#pragma once

#include "support/compile_options.h"

namespace gradplan {

/// Compiles a tiny CNN's training step, and takes a few steps with it and with the interpreter. Gives the
/// largest difference between their losses or states, which is NaN if any is. `device` is the GPU, if any.
double trial_step_error(const CompileOptions& options, int device);

}  // namespace gradplan
