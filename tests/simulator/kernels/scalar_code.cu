#include "tests/simulator/kernels/scalar_code.h"

using namespace gradplan::simulator::scalar_code;

/// Block i and thread j work on the pair (values[i], values[j]).
extern "C" __attribute__((device_kernel)) void all_pairs(const Word* values, Word* out) {
  const int i = __nvvm_read_ptx_sreg_ctaid_x();
  const int j = __nvvm_read_ptx_sreg_tid_x();
  all_results(values[i], values[j], out + (i * __nvvm_read_ptx_sreg_ntid_x() + j) * kResultCount);
}
