#pragma once

#include <memory>

#include "runtime/cuda/cudnn/session.h"

namespace gradplan::runtime::cuda {

/// Starts cuDNN in the current context. Gives null if it is absent or does not start, or if this build lacks
/// the module that calls it.
std::unique_ptr<DnnSession> open_dnn();
bool has_dnn_module();

}  // namespace gradplan::runtime::cuda
