#include <CLI/CLI.hpp>
#include <algorithm>
#include <limits>

#include "runtime/replicas/mpi.h"
#include "support/error.h"
#include "support/parse_number.h"
#include "tools/run/inputs.h"
#include "tools/run/run.h"
#include "tools/run/signals.h"

namespace gradplan::run {
namespace {

/// Far beyond any run, and small enough that counting steps cannot overflow.
constexpr int64_t kMaxSteps = 1'000'000'000'000'000;

/// CLI11's own conversion reads "010" as octal, and lets "-1" wrap round.
template <class T>
CLI::Option* add_number(CLI::App& app, const std::string& flag, std::optional<T>& target, T lowest, T highest,
                        const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    target = parse_number<T>(text);
    if (!target || *target < lowest || *target > highest) {
      throw CLI::ValidationError(
          flag, fmt::format("'{}' is not a whole number from {} to {}", text, lowest, highest));
    }
  };
  return app.add_option_function<std::string>(flag, store, help)->type_name("N");
}

CLI::Option* add_text(CLI::App& app, const std::string& flag, std::optional<std::string>& target,
                      const std::string& help) {
  const auto store = [&target](const std::string& text) { target = text; };
  return app.add_option_function<std::string>(flag, store, help)->type_name("FILE");
}

std::map<std::string, std::string> split_pairs(const std::string& flag, const std::string& form,
                                               const std::vector<std::string>& pairs) {
  std::map<std::string, std::string> result;
  for (const std::string& pair : pairs) {
    const size_t equals = pair.find('=');
    if (equals == 0 || equals == std::string::npos || equals + 1 == pair.size()) {
      throw CLI::ValidationError(flag, fmt::format("expected {}, not '{}'", form, pair));
    }
    if (!result.emplace(pair.substr(0, equals), pair.substr(equals + 1)).second) {
      throw CLI::ValidationError(flag, fmt::format("'{}' is given twice", pair.substr(0, equals)));
    }
  }
  return result;
}

/// An option that takes a list also swallows a PLAN that follows it.
void reclaim_plan(std::vector<std::string>& pairs, std::string& plan) {
  const auto found =
      std::ranges::find_if(pairs, [](const std::string& word) { return word.ends_with(".gplan"); });
  if (!plan.empty() || found == pairs.end()) return;
  plan = *found;
  pairs.erase(found);
}

Number setting_from(const std::string& name, const std::string& text) {
  if (const std::optional<Number> number = parse_setting(text)) return *number;
  throw CLI::ValidationError("--set",
                             fmt::format("the value of '{}' must be a number, not '{}'", name, text));
}

int parse_and_run(int argc, char** argv) {
  Arguments arguments;
  std::vector<std::string> inputs;
  std::vector<std::string> settings;
  CLI::App app("Trains or evaluates a compiled plan.", "gradplan-run");
  app.set_version_flag("--version", "gradplan-run " GRADPLAN_VERSION);
  app.add_option("PLAN", arguments.plan, "A .gplan file, from `gradplan compile`")->type_name("");
  add_text(app, "--entry", arguments.entry, "The entry to run (default: the first)")->type_name("NAME");
  app.add_option("--input", inputs, "One batch or a data set: .npy, .npz, safetensors or IDX, gzipped or not")
      ->type_name("NAME=FILE[:TENSOR]");
  auto* steps =
      add_number<int64_t>(app, "--steps", arguments.steps, 0, kMaxSteps, "Run N batches, in file order");
  add_number<int64_t>(app, "--epochs", arguments.epochs, 0, kMaxSteps,
                      "Walk the data N times; shuffled for training")
      ->excludes(steps);
  app.add_option("--set", settings, "Set a scalar input, or a hyperparameter such as lr")
      ->type_name("NAME=VALUE");
  auto* state = add_text(app, "--state", arguments.state,
                         "Start from a safetensors file, an index of shards or a model's folder");
  app.add_flag("--partial-state", arguments.partial_state,
               "Initialise the parameters and buffers that it lacks")
      ->needs(state);
  auto* save_state = add_text(app, "--save-state", arguments.save_state, "Save the state at the end");
  add_number<int64_t>(app, "--save-every", arguments.save_every, 1, kMaxSteps, "Also save it every N steps")
      ->needs(save_state);
  add_text(app, "--output", arguments.output, "Write the entry's outputs, as safetensors");
  add_number<uint64_t>(app, "--seed", arguments.seed, 0, std::numeric_limits<uint64_t>::max(),
                       "Seeds initial values, dropout and shuffling (default: the state's, or 0)");
  add_number<int>(app, "--threads", arguments.threads, 1, std::numeric_limits<int>::max(),
                  "CPU threads (default: the available cores)");
  add_number<int>(app, "--timeout", arguments.timeout, 1, std::numeric_limits<int>::max(),
                  "Under mpirun, give up on the other ranks after this long (default: 600)")
      ->type_name("SECONDS");
  add_text(app, "--trace", arguments.trace, "Write the launches' times, as a Chrome trace");
  app.add_flag("--profile", arguments.profile,
               "Print each kernel's time, its share of the machine's limit and its source");
  const std::vector<CLI::Option*> of_a_run =
      app.get_options([](CLI::Option* each) { return each->nonpositional(); });
  auto* pin = add_text(app, "--pin", arguments.pin,
                       "Run nothing, but write the plan with this GPU's choices of kernels");
  for (CLI::Option* option : of_a_run) pin->excludes(option);

  try {
    app.parse(argc, argv);
    reclaim_plan(inputs, arguments.plan);
    reclaim_plan(settings, arguments.plan);
    if (arguments.plan.empty()) throw CLI::RequiredError("PLAN");
    arguments.inputs = split_pairs("--input", "NAME=FILE", inputs);
    for (const auto& [name, text] : split_pairs("--set", "NAME=VALUE", settings)) {
      if (arguments.inputs.contains(name)) {
        throw CLI::ValidationError("--set", fmt::format("'{}' is also given with --input", name));
      }
      arguments.settings[name] = setting_from(name, text);
    }
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : usage_error("gradplan-run", error.what());
  }
  run(arguments);
  return 0;
}

}  // namespace
}  // namespace gradplan::run

int main(int argc, char** argv) {
  gradplan::run::install_signal_handlers();
  bool is_alone_in_failing = true;
  const int status = gradplan::run_program("gradplan-run", [&] {
    try {
      return gradplan::run::parse_and_run(argc, argv);
    } catch (const gradplan::runtime::SharedFailure&) {
      is_alone_in_failing = false;
      throw;
    }
  });
  if (status != 0 && is_alone_in_failing) return status;
  // This keeps mpirun from stopping a rank before it has said what went wrong.
  return gradplan::run_program("gradplan-run", [&] {
    gradplan::runtime::leave_mpi();
    return status;
  });
}
