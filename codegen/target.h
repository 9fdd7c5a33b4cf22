#pragma once

#include <span>
#include <string>
#include <vector>

#include "codegen/kernel/kernel.h"
#include "codegen/llvm/backend.h"
#include "passes/target_traits.h"
#include "plan/plan.h"

namespace gradplan::codegen {

/// The name under which each kernel is compiled, so that its code does not depend on its place in a plan.
constexpr std::string_view kKernelSymbol = "gradplan_kernel";

/// A kind of machine, set up for one arch and one set of options. Its methods are in the order of their use,
/// and several threads may call them at once.
class Target {
 public:
  virtual ~Target() = default;

  virtual const passes::TargetTraits& traits() const = 0;
  /// A plan that says what runs it, and holds nothing yet.
  virtual plan::Plan empty_plan() const = 0;

  /// Groups a function's stages into the program's kernels, and chooses their tiles.
  virtual void schedule(Program& program, std::vector<Stage> stages) const = 0;
  /// What the runtime must know to launch a kernel, but for its name and its code.
  virtual plan::Kernel describe(const Program& program, const Kernel& kernel) const = 0;
  /// Lets launches overlap. The plan's memory is laid out by now, and may grow within the budget.
  virtual void overlap_launches(plan::Plan& plan) const = 0;

  virtual Backend backend() const = 0;
  /// Adds the kernel to `module`, as a function called `name`. The code may depend on the kernel and the arch
  /// alone, since those are its key in the cache.
  virtual void emit(Program& program, const Kernel& kernel, const std::string& name, const Backend& backend,
                    llvm::Module& module) const = 0;
  /// The code of an optimized module with one kernel, named kKernelSymbol. It may be cached.
  virtual std::string assemble(const Backend& backend, llvm::Module& module) const = 0;
  /// Puts in the plan what assemble() gave for each of its kernels.
  virtual void link(std::span<const std::string> codes, plan::Plan& plan) const = 0;
};

}  // namespace gradplan::codegen
