#pragma once

#include "codegen/cuda/library_call.h"

namespace gradplan::codegen::cuda {

/// The contraction as a call of cuBLASLt, if it is a batch of matrix products. The call is whole if it is
/// large enough that the library's speed is worth more than a free choice of epilogue.
std::optional<LibraryOffer> offer_product(Program& program, const Stage& contraction, const Machine& machine);

/// If a whole call can also do `map`, which alone reads the contraction's result, makes it part of the call,
/// and gives its store on the contraction's axes.
std::optional<Store> absorb_epilogue(Program& program, const Stage& contraction, const Stage& map,
                                     LibraryCall& call);

}  // namespace gradplan::codegen::cuda
