#pragma once

#include <string>
#include <vector>

namespace gradplan::runtime {

/// What this machine has of NVIDIA's, looked for as a plan would.
struct CudaSurvey {
  struct Finding {
    std::string subject;
    std::string text;
  };
  struct Gpu {
    int ordinal;
    int capability;  ///< 86 for sm_86.
  };

  std::vector<Finding> findings;
  std::vector<Gpu> gpus;  ///< Those that start.
};

/// What is missing or broken is a finding, and no error.
CudaSurvey survey_cuda();

}  // namespace gradplan::runtime
