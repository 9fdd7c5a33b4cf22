#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "support/compile_options.h"

namespace gradplan::driver {

/// How users set a field of CompileOptions. The command line and Python both go by these.
struct Option {
  enum class Kind : uint8_t { flag, count, bytes, choice, text };

  std::string name;  ///< Python's keyword. The command line spells it with hyphens.
  Kind kind = Kind::text;
  std::string help;                  ///< If empty, the command line lacks the option.
  int64_t highest = 0;               ///< Of a count, which starts at 1.
  std::vector<std::string> choices;  ///< Of a choice.
  /// Takes a flag as "true" or "false". Throws UserError, which does not name the option.
  std::function<void(CompileOptions&, const std::string& text)> set;
};

const std::vector<Option>& all_options();

/// A JSON object with each option's kind, highest value and choices, by name.
std::string describe_options();

/// Takes a JSON object of options by name, which may also have `state_layouts` and `costs`. Throws UserError.
CompileOptions parse_options(std::string_view json);

}  // namespace gradplan::driver
