// Text IR in, text IR out, with the named passes in between.

#include <CLI/CLI.hpp>

#include "driver/targets.h"
#include "ir/text/text.h"
#include "passes/pipeline.h"
#include "support/file.h"

namespace gradplan {
namespace {

int parse_and_run(int argc, char** argv) {
  CLI::App app("Runs passes on text IR, in the order given.", "gradplan-opt");
  std::string path;
  std::string target = "cpu";
  bool locations = false;
  app.add_option("FILE", path, "A .gpir file, or - for standard input")->required();
  app.add_option("--target", target, "The target to decide for")
      ->check(CLI::IsMember(driver::target_names()));
  std::string precision = "f32";
  app.add_option("--precision", precision, "How far products may round")
      ->check(CLI::IsMember({"f32", "tf32", "bf16"}));
  app.add_flag("--locations", locations, "Print source locations");
  passes::MemoryEffort effort;
  app.add_option("--chunk-overhead", effort.chunk_overhead, "The share of time that chunk may add");
  app.add_option("--recompute-price", effort.recompute_price,
                 "The flops that chunk may repeat to save a byte");
  app.add_option("--recompute-share", effort.recompute_share, "The share of time that schedule may add");
  app.add_option("--min-bytes", effort.min_bytes, "The least memory that is worth any time");
  effort.nests_scans = true;
  int64_t replicas = 1;
  app.add_option("--replicas", replicas, "How many replicas train together")->check(CLI::Range(1, 1 << 16));
  std::map<const CLI::Option*, const passes::Pass*> flags;
  const std::vector<passes::Pass> pipeline = passes::pipeline();
  for (const passes::Pass& pass : pipeline) {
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
  passes::Settings settings(driver::make_target({.target = target})->traits(),
                            {.replicas = replicas,
                             .shard_optimizer = true,
                             .check_finite = true,
                             .trace_nan = app.count("--trace-nan") > 0,
                             .precision = parse_precision(precision).value_or(Precision::f32)});
  settings.memory = effort;
  for (const CLI::Option* option : app.parse_order()) {
    if (flags.contains(option)) passes::run_pass(*flags[option], module, settings);
  }
  write_standard_output(ir::print(module, {.locations = locations}));
  return 0;
}

}  // namespace
}  // namespace gradplan

int main(int argc, char** argv) {
  return gradplan::run_program("gradplan-opt", [&] { return gradplan::parse_and_run(argc, argv); });
}
