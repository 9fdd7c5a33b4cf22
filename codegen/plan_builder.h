#pragma once

#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "codegen/target.h"
#include "ir/ir.h"
#include "support/compile_options.h"

namespace gradplan::codegen {

/// The first use of one of the plan's kernels.
struct KernelSource {
  const Program* program;
  const Kernel* kernel;
  std::string_view identity;
};

/// Takes fused IR to scheduled kernels, and to a plan that lacks only their code. Throws UserError.
class PlanBuilder {
 public:
  /// One function, which is one variant of an entry.
  struct Unit {
    std::string entry;
    Program program;
    std::unordered_map<const Kernel*, int64_t> kernel_numbers;  ///< Their places in the plan.
    size_t variant = 0;
  };

  PlanBuilder(const ir::Module& module, const Target& target, const CompileOptions& options);

  /// It is a step of its own because it takes whatever memory the budget has left.
  void overlap_launches();

  plan::Plan& plan() { return plan_; }
  const std::deque<Unit>& units() const { return units_; }
  /// One for each of the plan's kernels.
  const std::vector<KernelSource>& kernels() const { return sources_; }

 private:
  void add_variant(const ir::Function& function);
  int64_t number_of(const Program& program, const Kernel& kernel);

  const Target& target_;
  plan::Plan plan_;
  std::deque<Unit> units_;
  std::vector<KernelSource> sources_;
  std::unordered_map<std::string, int64_t> numbers_;
};

}  // namespace gradplan::codegen
