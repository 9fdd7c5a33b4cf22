#include "simulator/interpreter/module.h"

#include <algorithm>

#include "simulator/fault.h"
#include "simulator/interpreter/kernel_builder.h"
#include "simulator/ptx/lexer.h"

namespace gradplan::simulator {

// After the delegation the object counts as constructed, so a throw below frees the variables.
Module::Module(const ptx::Module& source, DeviceMemory& memory) : Module(memory) {
  Scope globals;
  for (const ptx::Variable& variable : source.variables) {
    if (variable.space == Space::shared) continue;
    globals[variable.name] = {
        .kind = Symbol::Kind::variable, .value = add_variable(variable), .space = variable.space};
  }
  for (const ptx::Function& function : source.functions) {
    if (!function.is_kernel) continue;
    if (!kernels_.emplace(function.name, KernelBuilder::build(function, source, globals)).second) {
      ptx::reject(function.line, fmt::format("kernel '{}' is defined twice", function.name));
    }
  }
  for (const auto& [name, ranges] : source.argument_ranges) attach_argument_ranges(name, ranges);
}

Module::~Module() {
  for (const uint64_t address : variable_addresses_) memory_.free(address);
}

const Kernel* Module::find_kernel(const std::string& name) const {
  const auto found = kernels_.find(name);
  return found == kernels_.end() ? nullptr : &found->second;
}

uint64_t Module::add_variable(const ptx::Variable& variable) {
  if (variable.external || (variable.space != Space::global && variable.space != Space::constant)) {
    ptx::reject(variable.line, fmt::format("'{}' has no storage in this module", variable.name));
  }
  const uint32_t element_bytes = variable.type.bytes();
  if (variable.initializer.size() * element_bytes > variable.bytes) {
    ptx::reject(variable.line, fmt::format("'{}' has too many initial values", variable.name));
  }
  std::vector<std::byte> contents(variable.bytes);
  for (size_t i = 0; i < variable.initializer.size(); ++i) {
    const Bits value = literal_bits(variable.initializer[i], variable.type, variable.line);
    std::memcpy(&contents[i * element_bytes], &value, element_bytes);
  }
  const uint64_t address = memory_.allocate(variable.bytes, variable.space, variable.name);
  variable_addresses_.push_back(address);
  memory_.allocations().at(address).region.write(0, contents);
  return address;
}

void Module::attach_argument_ranges(const std::string& name, const std::vector<ptx::ArgumentRange>& ranges) {
  const auto found = kernels_.find(name);
  if (found == kernels_.end()) {
    fault(FaultKind::invalid_ptx, "gradplan.arguments names '{}', which is not a kernel of the module", name);
  }
  Kernel& kernel = found->second;
  const auto is_pointer = [](const KernelVariable& parameter) { return parameter.bytes == sizeof(uint64_t); };
  if (ranges.size() != kernel.parameters.size() || !std::ranges::all_of(kernel.parameters, is_pointer)) {
    fault(FaultKind::invalid_ptx,
          "gradplan.arguments gives kernel '{}' {} pointers, which its {} parameters are not", name,
          ranges.size(), kernel.parameters.size());
  }
  kernel.argument_ranges = ranges;
}

}  // namespace gradplan::simulator
