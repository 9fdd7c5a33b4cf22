#pragma once

#include "codegen/cuda/block_product.h"

namespace gradplan::codegen::cuda {

/// What a library could do for a contraction, before it is known what else the contraction's kernel does.
struct LibraryOffer {
  LibraryCall call;         ///< Unless it is whole, its only arguments are the factors.
  ir::Ints result_strides;  ///< Where the call puts its result, by the contraction's axes.
  double gain = 0;          ///< See library_gain().
};

/// The cycles that a library is taken to save over our own kernel, on all multiprocessors together.
double library_gain(const Program& program, const Stage& contraction, const Machine& machine);

/// The same for a convolution that reads windows, which leave the library less to gain.
double gain_over(const Tiling& ours, const Program& program, const Stage& contraction,
                 const Machine& machine);

/// Gives a scheduled kernel its library call, unless that has no chance of being faster. The stages after the
/// contraction become a kernel that finishes the library's result.
void add_library_call(Program& program, Kernel& kernel, LibraryOffer offer, const Machine& machine);

/// Takes away the calls that are not whole, and whose memory would raise the program's peak.
void drop_library_calls_at_peak(Program& program);

}  // namespace gradplan::codegen::cuda
