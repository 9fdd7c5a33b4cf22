#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "codegen/code_cache.h"
#include "codegen/listing.h"
#include "ir/ir.h"
#include "passes/settings.h"

/// The compiler's entry point, for every frontend.
namespace gradplan::driver {

/// The folder `kernels` of $GRADPLAN_CACHE_DIR, or else of the user's cache. None for a user with no home.
std::optional<codegen::CodeCache> user_cache();

/// Readies a plan to be shipped. A CUDA plan gets a cubin, if ptxas is at hand.
void prepare_to_save(plan::Plan& plan);

/// Takes a frontend's IR to a plan. Equal modules and options give equal plans. Throws UserError.
class Compiler {
 public:
  /// Kernels that `cache` holds are not compiled again.
  explicit Compiler(const CompileOptions& options, std::optional<codegen::CodeCache> cache = {});

  const codegen::Target& target() const { return *target_; }
  const passes::Settings& settings() const { return settings_; }

  /// Both of the halves below.
  plan::Plan compile(ir::Module module) const;

  /// Runs the passes. With a memory budget, each function gets the fastest form found with which the whole
  /// plan fits. Throws BudgetError.
  ir::Module optimize(ir::Module module) const;
  /// The plan for a module that optimize() gave.
  plan::Plan generate(const ir::Module& module) const;

  /// The same with no code and no overlap, which is far quicker, and tells the least memory that it needs.
  plan::Plan without_code(const ir::Module& module) const;
  /// What generate() passes through on its way.
  std::string listing(const ir::Module& module, codegen::Listing kind) const;

 private:
  std::unique_ptr<codegen::Target> target_;
  passes::Settings settings_;
  std::optional<codegen::CodeCache> cache_;
};

}  // namespace gradplan::driver
