#pragma once

#include <functional>
#include <string>
#include <vector>

#include "driver/driver.h"
#include "ir/builder.h"
#include "tests/unit/codegen/reference.h"

namespace gradplan::test {

/// The text of a module with one function, `step`.
std::string program_text(const std::function<void(ir::Module&, ir::Builder&)>& build);

/// The options with a GPU so small that small programs get the kernels of large ones.
CompileOptions on_a_small_gpu(CompileOptions options);
/// The options with costs under which Winograd, causal bands, chunking and recomputation pay wherever they
/// are possible. A GPU is small too.
CompileOptions with_every_rewrite(CompileOptions options);
bool has_every_rewrite(const CompileOptions& options);

/// The module after the whole pipeline. With every rewrite, each convolution may use Winograd's method.
ir::Module fused_module(const std::string& text, const CompileOptions& target);

/// The smallest memory budget that compiles, and what the plan takes without one.
struct BudgetRange {
  int64_t smallest = 0;
  int64_t ample = 0;
};
BudgetRange budget_range(const std::string& text, CompileOptions target);

/// Each CPU architecture that this machine can run, and CUDA if the simulator is built.
const std::vector<CompileOptions>& runnable_targets();

/// Gives "" if the compiled program does what the reference did, stays within its buffers, and gives the same
/// bits for 1, 2 and 3 threads. Otherwise it describes the first difference, throws or crashes.
std::string find_difference(const std::string& text, const Reference& reference,
                            const CompileOptions& target);
/// Fails the test if there is one.
void expect_matches(const std::string& text, const Reference& reference, const CompileOptions& target);

/// The last message of each kind, or "", from compiling for every target. Nothing is run.
struct Attempts {
  std::string refusal;  ///< A UserError.
  std::string fault;    ///< Any other error, or an invalid plan.
};
Attempts try_every_target(const std::string& text);
/// Fails the test if there is a fault, and gives the refusal.
std::string expect_plan_or_refusal(const std::string& text);

}  // namespace gradplan::test
