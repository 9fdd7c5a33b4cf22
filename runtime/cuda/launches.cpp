#include "runtime/cuda/launches.h"

#include "support/overloaded.h"

namespace gradplan::runtime::cuda {

Code::Code(Device& device, const plan::Plan& plan) : functions(device.load_kernels(plan)) {
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants) {
      for (const plan::Launch& launch : variant.launches) {
        if (std::holds_alternative<plan::ProductCall>(launch.action) && !blas) blas.emplace();
      }
    }
  }
}

Launches::Launches(const Device& device, const plan::Plan& plan, const plan::Variant& variant,
                   const Code& code, ArgumentTable arguments)
    : arguments_(std::move(arguments)) {
  uses_library_.resize(variant.launches.size());
  for (size_t index = 0; index < variant.launches.size(); ++index) {
    const plan::Launch& launch = variant.launches[index];
    const std::span<void*> addresses = arguments_.of_launch(index);
    const auto for_kernel = [&](const plan::KernelCall& call) -> Queuer {
      std::vector<void*> parameters;
      for (void*& address : addresses) parameters.push_back(static_cast<void*>(&address));
      return [&device, function = code.functions[call.kernel], &kernel = plan.kernels[call.kernel],
              parameters](CUstream stream) mutable {
        device.launch(function, kernel, parameters.data(), stream);
      };
    };
    const auto for_product = [&](const plan::ProductCall& call) -> Queuer {
      Queuer library = code.blas->prepare(variant, launch, call.product, addresses);
      uses_library_[index] = library != nullptr;
      return library ? library : for_kernel(call.fallback);
    };
    const auto for_collective = [&](const plan::Collective& collective) -> Queuer {
      return [&code, exchange = Exchange::of(collective, addresses)](CUstream stream) {
        code.nccl->queue(exchange, stream);
      };
    };
    queuers_.push_back(std::visit(Overloaded{for_kernel, for_product, for_collective}, launch.action));
  }
}

}  // namespace gradplan::runtime::cuda
