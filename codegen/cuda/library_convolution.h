#pragma once

#include "codegen/cuda/library_call.h"

namespace gradplan::codegen::cuda {

/// The contraction as a call of cuDNN, if it is a convolution or a gradient of one on plain tensors. The
/// result is channels-last.
std::optional<LibraryOffer> offer_convolution(Program& program, const Stage& contraction,
                                              const Machine& machine);

}  // namespace gradplan::codegen::cuda
