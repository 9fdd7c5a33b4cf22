#include "simulator/sample/sparse_launch.h"

#include <algorithm>
#include <set>
#include <utility>
#include "plan/launches.h"

#include "simulator/fault.h"
#include "simulator/ptx/parser.h"

namespace gradplan::simulator {
namespace {

const Kernel& find_kernel(const Module& module, const std::string& name) {
  const Kernel* kernel = module.find_kernel(name);
  if (kernel == nullptr || !kernel->argument_ranges)
    fault(FaultKind::api_misuse, "the PTX has no kernel '{}' with a gradplan.arguments comment", name);
  return *kernel;
}

Launch shape_of(const plan::Kernel& kernel) {
  return {{static_cast<uint32_t>(kernel.tiles), 1, 1},
          {static_cast<uint32_t>(kernel.block_threads), 1, 1},
          static_cast<uint64_t>(kernel.scratch_bytes)};
}

std::vector<plan::Argument> arguments_of_kernel(const plan::Launch& launch) {
  const auto* call = std::get_if<plan::TunedCall>(&launch.action);
  if (call == nullptr) return launch.arguments;
  std::vector<plan::Argument> own;
  for (const int64_t argument : call->kernels[0].arguments) own.push_back(launch.arguments[argument]);
  return own;
}

}  // namespace

SparseDevice::SparseDevice(std::string_view ptx) : module(ptx::parse(ptx), memory) {}

SparseDevice::SparseDevice(const plan::Plan& plan)
    : SparseDevice(std::string_view(reinterpret_cast<const char*>(plan.code.data()), plan.code.size())) {}

SparseLaunch::SparseLaunch(SparseDevice& device, const plan::Plan& plan, const plan::Launch& launch)
    : SparseLaunch(device, plan.kernels.at(plan::kernel_of(launch).value()).name,
                   shape_of(plan.kernels.at(plan::kernel_of(launch).value())), arguments_of_kernel(launch)) {}

SparseLaunch::SparseLaunch(SparseDevice& device, const std::string& kernel, Launch shape)
    : SparseLaunch(device, kernel, std::move(shape), {}) {}

SparseLaunch::SparseLaunch(SparseDevice& device, const std::string& kernel, Launch shape,
                           std::span<const plan::Argument> arguments)
    : memory_(device.memory), kernel_(find_kernel(device.module, kernel)), launch_(std::move(shape)) {
  const std::vector<ptx::ArgumentRange>& ranges = *kernel_.argument_ranges;
  if (!arguments.empty() && arguments.size() != ranges.size()) {
    fault(FaultKind::api_misuse, "kernel '{}' has {} parameters, but the launch has {} arguments", kernel,
          ranges.size(), arguments.size());
  }
  for (size_t i = 0; i < ranges.size(); ++i) {
    const size_t first =
        arguments.empty()
            ? i
            : std::ranges::find(arguments, arguments[i].buffer, &plan::Argument::buffer) - arguments.begin();
    addresses_.push_back(first < i ? addresses_[first] : memory_.allocate(ranges[i].bytes));
    if (ranges[i].readable) memory_.allocations().at(addresses_[i]).region.assume_zeros();
  }
  const auto bytes = std::as_bytes(std::span(addresses_));
  launch_.parameters.assign(bytes.begin(), bytes.end());
}

SparseLaunch::~SparseLaunch() {
  for (const uint64_t address : std::set(addresses_.begin(), addresses_.end())) memory_.free(address);
}

Place SparseLaunch::locate(size_t argument, uint64_t element, uint64_t bytes) {
  const uint64_t count = kernel_.argument_ranges->at(argument).bytes / bytes;
  if (element >= count)
    fault(FaultKind::out_of_bounds, "element {} of argument {}, which has {}", element, argument, count);
  return memory_.locate(addresses_[argument] + element * bytes, bytes, "an element");
}

std::vector<uint64_t> SparseLaunch::run(const std::vector<uint64_t>& blocks, uint64_t instruction_limit,
                                        Observer* observer) {
  return run_blocks(kernel_, launch_, memory_, blocks, instruction_limit, observer);
}

}  // namespace gradplan::simulator
