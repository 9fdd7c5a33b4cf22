#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "simulator/interpreter/kernel.h"
#include "simulator/memory/device_memory.h"
#include "simulator/ptx/syntax.h"

namespace gradplan::simulator {

/// Decoded kernels, and the module's variables in `memory`, which must outlive it.
class Module {
 public:
  /// Decodes every instruction of every kernel, so an unknown one is a Fault even if it would never run.
  Module(const ptx::Module& source, DeviceMemory& memory);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  ~Module();

  /// Null if there is none.
  const Kernel* find_kernel(const std::string& name) const;

 private:
  explicit Module(DeviceMemory& memory) : memory_(memory) {}

  uint64_t add_variable(const ptx::Variable& variable);
  void attach_argument_ranges(const std::string& name, const std::vector<ptx::ArgumentRange>& ranges);

  DeviceMemory& memory_;
  std::vector<uint64_t> variable_addresses_;
  std::map<std::string, Kernel> kernels_;
};

}  // namespace gradplan::simulator
