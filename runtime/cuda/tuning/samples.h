#pragma once

#include "runtime/cuda/tuning/ways.h"
#include "runtime/io/host_tensor.h"

/// The numbers on which a launch's ways are compared. A step's own would not do: they may be all zeros.
namespace gradplan::runtime::cuda {

/// Repeated, it fills one of the launch's arguments. The factors are sparse and small, so that every sum is
/// exact in any order and in bf16. The ways then agree even where an epilogue compares a sum with a number.
io::HostTensor sample_for(const TunedLaunch& tuned, int64_t argument);

/// Whether two sets of results differ by no more than rounding in an epilogue explains.
bool agree(const io::HostTensor& found, const io::HostTensor& expected);

}  // namespace gradplan::runtime::cuda
