#include "tools/run/hyperparameters.h"

#include <array>
#include <cmath>
#include <utility>

#include "runtime/initializer.h"
#include "tools/run/inputs.h"
#include "tools/run/progress.h"

namespace gradplan::run {
namespace {

struct Range {
  const char* words;
  bool (*holds)(double);
};

constexpr Range kFinite{"finite", [](double x) { return std::isfinite(x); }};
constexpr Range kNotNegative{"at least 0", [](double x) { return x >= 0; }};

struct Rule {
  std::string_view option;
  Range range;
};

/// What the optimizers of torch.optim ask of their options, and then what a saved scheduler does.
constexpr std::array<Rule, 14> kRules{{
    {"lr", kNotNegative},
    {"momentum", kNotNegative},
    {"weight_decay", kNotNegative},
    {"eps", kNotNegative},
    {"alpha", kNotNegative},
    {"lr_decay", kNotNegative},
    {"momentum_decay", kNotNegative},
    {"betas", {"at least 0 and less than 1", [](double x) { return x >= 0 && x < 1; }}},
    {"rho", {"from 0 to 1", [](double x) { return x >= 0 && x <= 1; }}},
    {"etas.0", {"between 0 and 1", [](double x) { return x > 0 && x < 1; }}},
    {"etas.1", {"more than 1", [](double x) { return x > 1; }}},
    {"beta2_decay", {"at most 0", [](double x) { return x <= 0; }}},
    {"d", {"at least 1", [](double x) { return x >= 1; }}},
    {"scheduler_interval", {"a whole number from 1", [](double x) { return x >= 1 && x == std::floor(x); }}},
}};

/// An option's name may have an optimizer's in front, and the numbers of an element and a group behind.
bool is_option(const std::string& name, std::string_view option) {
  const size_t last_letter = name.find_last_not_of(".0123456789");
  const size_t dot = name.rfind('.', last_letter);
  return (name.substr(dot == std::string::npos ? 0 : dot + 1) + ".").starts_with(std::string(option) + ".");
}

std::string text_of(const io::HostTensor& value) {
  return io::element_text(value.data.data(), io::encoding_of(value.type.dtype));
}

io::HostTensor checked(const StateVariable& variable, const Number& number, const std::string& origin) {
  io::HostTensor value = setting_as_tensor(origin, number, variable.type).read(variable.type.dtype);
  const auto require = [&](const Range& range) {
    // A plan's own value outside the range shows an optimizer that means something else by the name.
    user_check(range.holds(value.value(0)) || !range.holds(runtime::initial_value(variable, 0).value(0)),
               "{} must be {}, but is {}", origin, range.words, text_of(value));
  };
  require(kFinite);
  for (const Rule& rule : kRules) {
    if (is_option(variable.name, rule.option)) require(rule.range);
  }
  return value;
}

}  // namespace

Hyperparameters choose_hyperparameters(const plan::Plan& plan, const Arguments& arguments,
                                       const RunRecord& loaded) {
  Hyperparameters values;
  for (const plan::StateSlot& slot : plan.state) {
    const StateVariable& variable = slot.variable;
    const std::string& name = variable.name;
    if (variable.role != StateRole::hyperparameter) continue;
    if (arguments.settings.contains(name)) {
      values[name] = checked(variable, arguments.settings.at(name), "--set " + name);
    } else if (loaded.settings.contains(name)) {
      const std::string origin =
          fmt::format("the {} that '{}' was trained with", name, arguments.state.value_or(""));
      const std::optional<Number> number = parse_setting(loaded.settings.at(name));
      if (!number) user_error("{} is not a number: '{}'", origin, loaded.settings.at(name));
      values[name] = checked(variable, *number, origin);
    } else {
      values[name] = runtime::initial_value(variable, 0);
    }
  }
  return values;
}

void record_hyperparameters(const plan::Plan& plan, const Arguments& arguments, const Hyperparameters& values,
                            RunRecord& record) {
  for (const plan::StateSlot& slot : plan.state) {
    const std::string& name = slot.variable.name;
    if (!values.contains(name)) continue;
    const std::string used = text_of(values.at(name));
    const std::string plans = text_of(runtime::initial_value(slot.variable, 0));
    if (used != plans) {
      record.settings[name] = used;
    } else {
      record.settings.erase(name);
    }
    const std::string earlier = std::exchange(record.hyperparameters[name], used);
    if (arguments.settings.contains(name)) continue;
    if (used != plans) {
      note(fmt::format("{0} is {1}, as the state was trained; --set {0}={2} would give the plan's", name,
                       used, plans));
    } else if (!earlier.empty() && earlier != used) {
      note(fmt::format(
          "{0} is the plan's {1}, but the state was trained with {2}; --set {0}={2} would keep that", name,
          used, earlier));
    }
  }
}

}  // namespace gradplan::run
