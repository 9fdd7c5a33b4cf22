#pragma once

#include <string>

#include "codegen/compile.h"
#include "frontend/json/description.h"

/// The commands of `gradplan`, after their arguments are parsed. Each throws UserError.
namespace gradplan::commands {

struct Model {
  std::string path;
  frontend::SizeOverrides sizes;
  codegen::Options options;
};

/// The name that `--after` gives the IR before any pass.
constexpr std::string_view kFrontend = "frontend";

void compile(const Model& model, const std::string& plan_path);
/// `after` is a pass, or empty for all of them.
void dump(const Model& model, const std::string& after, const std::string& form);
void inspect(const std::string& plan_path, bool as_json);

}  // namespace gradplan::commands
