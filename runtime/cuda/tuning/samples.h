#pragma once

#include "runtime/cuda/tuning/ways.h"
#include "runtime/io/host_tensor.h"

/// The numbers on which a launch's ways are compared. A step's own would not do: they may be all zeros.
namespace gradplan::runtime::cuda {

/// Repeated, it fills one of the launch's arguments. The factors are sparse and small, so that every sum is
/// exact in any order and in bf16. The ways then agree even where an epilogue compares a sum with a number.
io::HostTensor sample_for(const TunedLaunch& tuned, int64_t argument);

/// The mean of its finite magnitudes.
double typical_size(const io::HostTensor& result);

/// Whether two sets of results differ by no more than rounding in an epilogue explains.
/// If each value is a sum, `size_of_terms` is that of its terms' magnitudes, which its rounding follows.
bool agree(const io::HostTensor& found, const io::HostTensor& expected, double size_of_terms = 0);

}  // namespace gradplan::runtime::cuda
