#pragma once

#include <memory>
#include <string>
#include <vector>

#include "codegen/target.h"
#include "support/compile_options.h"

namespace gradplan::driver {

std::vector<std::string> target_names();
/// `options.target`, or else the target that its arch implies.
std::string target_name(const CompileOptions& options);
/// Throws UserError for an unknown target, arch or cost trait.
std::unique_ptr<codegen::Target> make_target(const CompileOptions& options);

}  // namespace gradplan::driver
