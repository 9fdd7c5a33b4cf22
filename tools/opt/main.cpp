// Text IR in, text IR out, with the named passes in between.

#include <CLI/CLI.hpp>

#include "ir/text/text.h"
#include "passes/pipeline.h"
#include "runtime/base/file.h"

namespace gradplan {
namespace {

int parse_and_run(int argc, char** argv) {
  CLI::App app("Runs passes on text IR, in the order given.", "gradplan-opt");
  std::string path;
  std::string target = "cpu";
  bool locations = false;
  app.add_option("FILE", path, "A .gpir file, or - for standard input")->required();
  app.add_option("--target", target, "The target to decide for")->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_flag("--locations", locations, "Print source locations");
  std::map<const CLI::Option*, const passes::Pass*> flags;
  for (const passes::Pass& pass : passes::pipeline()) {
    flags[app.add_flag("--" + std::string(pass.name))
              ->description(std::string(pass.summary))
              ->group("Passes")] = &pass;
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : usage_error("gradplan-opt", error.what());
  }

  ir::Module module = ir::parse(map_file(path == "-" ? "/dev/stdin" : path).text(), path);
  for (const CLI::Option* option : app.parse_order()) {
    if (flags.contains(option))
      passes::run_pass(*flags[option], module, target == "cuda" ? passes::kCudaTraits : passes::kCpuTraits);
  }
  write_standard_output(ir::print(module, {.locations = locations}));
  return 0;
}

}  // namespace
}  // namespace gradplan

int main(int argc, char** argv) {
  return gradplan::run_program("gradplan-opt", [&] { return gradplan::parse_and_run(argc, argv); });
}
