#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/io/tensor_file.h"
#include "tools/run/run.h"

namespace gradplan::run {

/// One for each of an entry's input slots. Empty where none was given and the entry never reads it.
using Sources = std::vector<std::optional<io::StoredTensor>>;

/// Empty if the text is not a number, `true` or `false`.
std::optional<Number> parse_setting(const std::string& text);
/// Throws UserError, which starts with `origin`, if the type cannot hold the number.
io::StoredTensor setting_as_tensor(const std::string& origin, const Number& number, const TensorType& type);

struct InputPlace {
  std::string path;
  std::optional<std::string> tensor;
};

/// Reads an `--input`'s FILE or FILE:TENSOR. A file whose own name has the colon comes first.
InputPlace locate_input(const std::string& text);

/// Refuses an `--input` or `--set` name that means nothing to the plan. Another entry's input is let through,
/// so that one list of inputs serves every entry.
void check_names(const plan::Plan& plan, const Arguments& arguments);

/// Opens what the entry needs, and checks that every value converts to its slot's dtype.
Sources open_inputs(const plan::Entry& entry, const Arguments& arguments);

}  // namespace gradplan::run
