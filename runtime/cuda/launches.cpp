#include "runtime/cuda/launches.h"

namespace gradplan::runtime::cuda {

Code::Code(Device& device, const plan::Plan& plan) : functions(device.load_kernels(plan)) {
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants) {
      for (const plan::Launch& launch : variant.launches) {
        if (launch.product && !blas) blas.emplace();
      }
    }
  }
}

Launches::Launches(const Device& device, const plan::Plan& plan, const plan::Variant& variant,
                   const Code& code, ArgumentTable arguments)
    : arguments_(std::move(arguments)) {
  for (const plan::Launch& launch : variant.launches) {
    const std::span<void*> addresses = arguments_.of_launch(queuers_.size());
    auto& queuer = queuers_.emplace_back();
    if (launch.collective) {
      queuer = [&code, exchange = Exchange::of(*launch.collective, addresses)](CUstream stream) {
        code.nccl->queue(exchange, stream);
      };
    }
    if (launch.product) queuer = code.blas->prepare(variant, launch, addresses);
    uses_library_.push_back(launch.product && queuer);
    if (queuer) continue;
    std::vector<void*> parameters;
    for (void*& address : addresses) parameters.push_back(static_cast<void*>(&address));
    queuer = [&device, function = code.functions[launch.kernel], &kernel = plan.kernels[launch.kernel],
              parameters](CUstream stream) mutable {
      device.launch(function, kernel, parameters.data(), stream);
    };
  }
}

}  // namespace gradplan::runtime::cuda
