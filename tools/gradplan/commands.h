#pragma once

#include <string>

#include "driver/ranges.h"
#include "frontend/json/description.h"
#include "support/compile_options.h"

/// The commands of `gradplan`, after their arguments are parsed. Each throws UserError.
namespace gradplan::commands {

struct Model {
  std::string path;
  frontend::SizeOverrides sizes;
  std::vector<driver::SizeRange> ranges;
  CompileOptions options;
};

/// The name that `--after` gives the IR before any pass.
constexpr std::string_view kFrontend = "frontend";

void compile(const Model& model, const std::string& plan_path, bool times_passes);
/// `after` is a pass, or empty for all of them.
void dump(const Model& model, const std::string& after, const std::string& form);
/// With a page to write, it prints only JSON, and only if asked.
void inspect(const std::string& plan_path, bool as_json, const std::optional<std::string>& page_path);
void print_ptx(const std::string& plan_path);
void verify(const std::string& plan_path);
void pack(const std::string& path, std::optional<int64_t> capacity);
/// Prints what this machine has, and whether each target that it can use trains as it should.
void doctor();

}  // namespace gradplan::commands
