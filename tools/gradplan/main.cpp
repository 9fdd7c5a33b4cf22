#include <CLI/CLI.hpp>
#include <algorithm>

#include "driver/options.h"
#include "passes/pipeline.h"
#include "runtime/cpu/cores.h"
#include "support/parse_number.h"
#include "support/suggest.h"
#include "support/units.h"
#include "tools/gradplan/commands.h"

namespace gradplan {
namespace {

/// What `compile` and `dump` share.
struct ModelArguments {
  std::string path;
  std::vector<std::string> sizes;
  CompileOptions options{.max_threads = available_cores()};
};

CLI::Validator one_of(const std::vector<std::string>& choices) {
  const auto check = [choices](const std::string& word) {
    if (std::ranges::find(choices, word) != choices.end()) return std::string();
    const std::string hint = did_you_mean(word, choices);
    return fmt::format("'{}' is not one of {}{}", word, CLI::detail::join(choices, ", "), hint);
  };
  return {check, CLI::detail::join(choices, "|")};
}

void add_option(CLI::App& command, const driver::Option& option, CompileOptions& options) {
  using enum driver::Option::Kind;
  std::string name = "--" + option.name;
  std::ranges::replace(name, '_', '-');
  const auto set = [name, &option, &options](const std::string& value) {
    try {
      option.set(options, value);
    } catch (const UserError& error) {
      throw CLI::ValidationError(name, error.what());
    }
  };
  if (option.kind == flag) {
    command.add_flag_function(name, [set](int64_t count) { set(count > 0 ? "true" : "false"); }, option.help);
    return;
  }
  command.add_option_function<std::string>(name, set, option.help)
      ->type_name(option.kind == count   ? "N"
                  : option.kind == bytes ? "BYTES"
                  : option.kind == text  ? "NAME"
                                         : CLI::detail::join(option.choices, "|"));
}

void add_model_options(CLI::App& command, ModelArguments& arguments) {
  command.add_option("MODEL", arguments.path, "A .json description or .gpir text IR")
      ->required()
      ->type_name("");
  command
      .add_option("--size", arguments.sizes,
                  "Set a named size; each further value adds a variant, and a range makes one for all of it")
      ->type_name("NAME=N[,N...]|N..N")
      ->allow_extra_args(false);
  for (const driver::Option& option : driver::all_options()) {
    if (!option.help.empty()) add_option(command, option, arguments.options);
  }
  for (const char* name : {"--shard-optimizer", "--shard-parameters"})
    command.get_option(name)->needs("--replicas");
}

/// A size that is not a whole number is a fault of the model, like one that is zero.
frontend::SizeOverrides::value_type parse_size(const std::string& text, const std::string& model_path) {
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos) {
    throw CLI::ValidationError("--size", fmt::format("expected NAME=N[,N...], not '{}'", text));
  }
  frontend::SizeOverrides::value_type size{text.substr(0, equals), {}};
  for (const std::string& item : CLI::detail::split(text.substr(equals + 1), ',')) {
    const std::optional<int64_t> value = parse_number<int64_t>(item);
    user_check(value.has_value(), Location{model_path},
               "the size '{}' must be a whole number from 1 to 2^48, but is set to '{}'", size.first, item);
    size.second.push_back(*value);
  }
  return size;
}

commands::Model parse_model(const ModelArguments& arguments) {
  commands::Model model{.path = arguments.path, .options = arguments.options};
  for (std::string size : arguments.sizes) {
    const size_t dots = size.find("..");
    if (dots == std::string::npos) {
      model.sizes.push_back(parse_size(size, model.path));
      continue;
    }
    const auto [name, ends] = parse_size(size.replace(dots, 2, ","), model.path);
    user_check(ends.size() == 2 && std::max<int64_t>(2, ends[0]) < ends[1], Location{model.path},
               "the range of '{}' must be LEAST..MOST, and end above both its start and 2", name);
    model.ranges.push_back({name, ends[0], ends[1]});
  }
  return model;
}

void dump(ModelArguments arguments, const std::string& after, const std::string& form) {
  if (!after.empty() && form != "ir" && form != "dot") {
    throw CLI::ValidationError("--after",
                               fmt::format("goes with --emit ir or dot; {} comes after every pass", form));
  }
  if (form == "ptx" && arguments.options.target == "cpu")
    throw CLI::ValidationError("--emit", "ptx needs --target cuda");
  if (form == "ptx") arguments.options.target = "cuda";
  commands::dump(parse_model(arguments), after, form);
}

int64_t parse_capacity(const std::string& text) {
  const std::optional<int64_t> capacity = parse_bytes(text);
  if (!capacity)
    throw CLI::ValidationError("--capacity", fmt::format("'{}' is not a size such as 4096 or 1MiB", text));
  return *capacity;
}

int parse_and_run(int argc, char** argv) {
  CLI::App app("Compiles whole training steps ahead of time.", "gradplan");
  app.set_version_flag("--version", "gradplan " GRADPLAN_VERSION);
  app.require_subcommand(1);
  ModelArguments model;
  std::string plan_path;

  CLI::App& compile = *app.add_subcommand("compile", "Compile a model to a plan");
  add_model_options(compile, model);
  compile.add_option("-o,--output", plan_path, "The .gplan file to write")->required()->type_name("PLAN");
  bool times_passes = false;
  compile.add_flag("--time-passes", times_passes, "Print the seconds of each phase and pass");
  compile.callback([&] { commands::compile(parse_model(model), plan_path, times_passes); });

  std::string after;
  std::string form = "ir";
  std::vector<std::string> steps{std::string(commands::kFrontend)};
  for (const passes::Pass& pass : passes::pipeline()) steps.emplace_back(pass.name);
  CLI::App& dumper = *app.add_subcommand("dump", "Print a model at some stage of its compilation");
  add_model_options(dumper, model);
  dumper.add_option("--after", after, "Stop after this pass (default: the last)")
      ->type_name("")
      ->check(one_of(steps));
  dumper.add_option("--emit", form, "What to print (default: ir)")
      ->type_name("")
      ->check(one_of({"ir", "dot", "kernels", "llvm", "asm", "ptx"}));
  dumper.callback([&] { dump(model, after, form); });

  bool as_json = false;
  CLI::App& inspect = *app.add_subcommand("inspect", "Describe a plan: its entries, state and memory");
  inspect.add_option("PLAN", plan_path, "A .gplan file")->required()->type_name("");
  inspect.add_flag("--json", as_json, "Print JSON");
  std::optional<std::string> page_path;
  inspect
      .add_option_function<std::string>(
          "--html", [&](const std::string& path) { page_path = path; },
          "Write a page that draws the arena over time")
      ->type_name("FILE");
  bool as_ptx = false;
  inspect.add_flag("--ptx", as_ptx, "Print a CUDA plan's PTX")->excludes("--json", "--html");
  inspect.callback(
      [&] { as_ptx ? commands::print_ptx(plan_path) : commands::inspect(plan_path, as_json, page_path); });

  CLI::App& verify = *app.add_subcommand("verify", "Prove that a plan's launches use its memory soundly");
  verify.add_option("PLAN", plan_path, "A .gplan file")->required()->type_name("");
  verify.callback([&] { commands::verify(plan_path); });

  std::string table_path;
  std::optional<int64_t> capacity;
  CLI::App& pack = *app.add_subcommand("pack", "Give buffers with known lifetimes offsets in a small arena");
  pack.add_option("BUFFERS", table_path, "A CSV file with the columns id,lower,upper,size")
      ->required()
      ->type_name("");
  pack.add_option_function<std::string>(
          "--capacity", [&](const std::string& text) { capacity = parse_capacity(text); },
          "Stop at an arena of this size, and fail if none is found")
      ->type_name("N");
  pack.callback([&] { commands::pack(table_path, capacity); });

  app.add_subcommand("doctor", "Show what this machine has, and try a training step on each target")
      ->callback(commands::doctor);

  try {
    if (argc > 1 && argv[1][0] != '-') {
      const std::string fault =
          one_of({"compile", "dump", "inspect", "verify", "pack", "doctor"})(std::string(argv[1]));
      if (!fault.empty()) throw CLI::ValidationError("the command " + fault);
    }
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : usage_error("gradplan", error.what());
  }
  return 0;
}

}  // namespace
}  // namespace gradplan

int main(int argc, char** argv) {
  return gradplan::run_program("gradplan", [&] { return gradplan::parse_and_run(argc, argv); });
}
