#include "tools/run/inputs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "support/parse_number.h"
#include "support/suggest.h"
#include "tools/run/ranges.h"

namespace gradplan::run {
namespace {

using Names = std::vector<std::string>;

bool contains(const Names& names, const std::string& name) { return std::ranges::count(names, name) > 0; }

void add(Names& names, const std::string& name) {
  if (!contains(names, name)) names.push_back(name);
}

[[noreturn]] void refuse_name(std::string_view kind, const std::string& name, const Names& known) {
  user_error("the plan has no {} '{}' (it has {}){}", kind, name,
             known.empty() ? "none" : fmt::to_string(fmt::join(known, ", ")), did_you_mean(name, known));
}

const io::StoredTensor& find_input(const io::TensorFile& file, const std::string& name) {
  const Names names = file.names();
  if (names.size() > 1 && !contains(names, name)) {
    constexpr size_t kShown = 8;
    user_error(
        "'{0}' holds {1} tensors ({2}{3}), and none is called '{4}'; choose one with --input {4}={0}:NAME{5}",
        file.path, names.size(), fmt::join(std::span(names).first(std::min(names.size(), kShown)), ", "),
        names.size() > kShown ? "..." : "", name, did_you_mean(name, names));
  }
  return file.select(name);
}

bool reads_input(const plan::Variant& variant, int64_t slot) {
  return std::ranges::any_of(variant.buffers, [&](const plan::Buffer& buffer) {
    return buffer.space == plan::Space::input && buffer.slot == slot;
  });
}

}  // namespace

std::optional<Number> parse_setting(const std::string& text) {
  if (text == "true" || text == "false") return int64_t{text == "true"};
  if (const auto integer = parse_number<int64_t>(text)) return *integer;
  if (const auto real = parse_number<double>(text); real && !std::isnan(*real)) return *real;
  return std::nullopt;
}

io::StoredTensor setting_as_tensor(const std::string& origin, const Number& number, const TensorType& type) {
  const io::Encoding encoding =
      io::encoding_of(std::holds_alternative<double>(number) ? DType::f64 : DType::i64);
  const auto bytes =
      std::visit([](const auto& value) { return std::as_bytes(std::span(&value, 1)); }, number);
  io::StoredTensor tensor{origin, encoding, type.shape, SharedBytes::from({bytes.begin(), bytes.end()})};
  tensor.check_converts(type.dtype);
  return tensor;
}

InputPlace locate_input(const std::string& text) {
  const size_t colon = text.rfind(':');
  std::error_code ignored;
  if (colon == std::string::npos || std::filesystem::exists(text, ignored) ||
      !std::filesystem::exists(text.substr(0, colon), ignored)) {
    return {text};
  }
  return {text.substr(0, colon), text.substr(colon + 1)};
}

void check_names(const plan::Plan& plan, const Arguments& arguments) {
  Names inputs;
  Names scalars;
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Slot& slot : entry.variants[0].inputs) {
      add(inputs, slot.name);
      if (slot.type.elements() == 1) add(scalars, slot.name);
    }
  }
  for (const plan::StateSlot& slot : plan.state) {
    if (slot.variable.role == StateRole::hyperparameter) add(scalars, slot.variable.name);
  }
  for (const auto& [name, path] : arguments.inputs) {
    if (contains(inputs, name)) continue;
    user_check(!contains(scalars, name), "'{0}' is a hyperparameter: give it with --set {0}=VALUE", name);
    refuse_name("input", name, inputs);
  }
  for (const auto& [name, value] : arguments.settings) {
    if (contains(scalars, name)) continue;
    user_check(!contains(inputs, name), "the input '{0}' is not a scalar: give it with --input {0}=FILE",
               name);
    refuse_name("hyperparameter or scalar input", name, scalars);
  }
}

Sources open_inputs(const plan::Entry& entry, const Arguments& arguments) {
  const std::vector<plan::Slot>& slots = entry.variants[0].inputs;
  Sources sources(slots.size());
  std::map<std::string, io::TensorFile> files;  // One file may hold several inputs.
  for (int64_t index = 0; index < std::ssize(slots); ++index) {
    const auto& [name, type, strides] = slots[index];
    const bool scalar = type.elements() == 1;
    if (arguments.inputs.contains(name)) {
      const auto [path, tensor] = locate_input(arguments.inputs.at(name));
      if (!files.contains(path)) files[path] = io::read_tensor_file(path);
      sources[index] = tensor ? files[path].at(*tensor) : find_input(files[path], name);
      sources[index]->check_converts(type.dtype);
    } else if (scalar && arguments.settings.contains(name)) {
      sources[index] = setting_as_tensor("--set " + name, arguments.settings.at(name), type);
    } else if (!is_size(entry.variants[0], index) &&
               std::ranges::any_of(entry.variants,
                                   [&](const auto& each) { return reads_input(each, index); })) {
      user_error("the entry '{}' needs the input '{}' ({}): add {} {}={}", entry.name, name, to_string(type),
                 scalar ? "--set" : "--input", name, scalar ? "VALUE" : "FILE");
    }
  }
  return sources;
}

}  // namespace gradplan::run
