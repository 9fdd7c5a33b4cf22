#include "runtime/cuda/launches.h"

#include "support/overloaded.h"

namespace gradplan::runtime::cuda {

Code::Code(Device& device, const plan::Plan& plan, bool is_deterministic)
    : functions(device.load_kernels(plan)), tuner(device, plan, functions, is_deterministic) {}

Launches::Launches(const Device& device, const plan::Plan& plan, const plan::Variant& variant,
                   const Code& code, ArgumentTable arguments)
    : arguments_(std::move(arguments)) {
  ways_taken_.resize(variant.launches.size());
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
    const auto for_tuned = [&](const plan::TunedCall& call) -> Queuer {
      return [&code, &launch, addresses, &taken = ways_taken_[index],
              fallback = code.tuner.fallback_of({variant, launch, call})](CUstream stream) {
        const Algorithm& way = code.tuner.way_of(launch);
        taken = way.name;
        if (way.queue(addresses, stream)) return;
        taken = kFallbackWay;
        fallback.queue(addresses, stream);
      };
    };
    const auto for_collective = [&](const plan::Collective& collective) -> Queuer {
      return [&code, exchange = Exchange::of(collective, addresses)](CUstream stream) {
        code.nccl->queue(exchange, stream);
      };
    };
    const auto for_copy = [&](const plan::Copy& copy) -> Queuer {
      return std::bind_front(copy.is_to_host ? &Device::copy_to_host : &Device::copy_to_device, &device,
                             addresses[1], addresses[0], launch.arguments[0].end);
    };
    queuers_.push_back(
        std::visit(Overloaded{for_kernel, for_tuned, for_collective, for_copy}, launch.action));
  }
}

}  // namespace gradplan::runtime::cuda
