#include "frontend/json/description.h"

#include <algorithm>

#include "frontend/json/blocks.h"
#include "frontend/json/entries.h"
#include "ir/ops.h"
#include "ir/signature.h"
#include "ir/verifier.h"

namespace gradplan::frontend {
namespace {

constexpr int64_t kFormat = 1;
// Each variant is compiled by itself.
constexpr size_t kMaxVariants = 64;

void check_format(const Field& description) {
  const Field format = description["format"];
  // A later format may have keys that this one lacks, so its number is the better complaint.
  if (format) {
    if (format.is_text()) format.reject("a whole number");
    format.check(format.integer() == kFormat,
                 "this is format {}, but this version of gradplan reads format {}", format.integer(),
                 kFormat);
  }
  description.expect_keys(
      {"format", "sizes", "inputs", "parameters", "buffers", "blocks", "graph", "entries"});
  format.check(static_cast<bool>(format), "'format' is missing: add \"format\": {}", kFormat);
}

/// Every combination of the overrides, the main one first.
std::vector<Sizes> combinations(const Field& declared, const SizeOverrides& overrides) {
  Names names;
  for (const Field& size : declared.members()) names.push_back(size.key());
  const Location file{declared.location().file};
  std::vector<Sizes> all(1);
  for (const auto& [name, values] : overrides) {
    user_check(std::ranges::find(names, name) != names.end(), file, "there is no size '{}' to set{}", name,
               hint(name, names));
    user_check(!all.front().contains(name), file, "the size '{}' is set twice; list its values together",
               name);
    user_check(!values.empty(), file, "the size '{}' is given no value", name);
    std::vector<Sizes> extended;
    for (const int64_t value : values) {
      user_check(value > 0, file, "the size '{}' must be positive, but is set to {}", name, value);
      user_check(value <= kMaxElements, file, "the size '{}' is too large: {}; the limit is 2^48", name,
                 value);
      for (Sizes sizes : all) {
        sizes[name] = value;
        if (std::ranges::find(extended, sizes) == extended.end()) extended.push_back(std::move(sizes));
      }
      user_check(extended.size() <= kMaxVariants, file, "the sizes make more than {} combinations",
                 kMaxVariants);
    }
    all = std::move(extended);
  }
  return all;
}

/// Fills in `sizes` one by one, since each may use those before it.
void read_sizes(const Field& declared, const Sizes& overrides, Sizes& sizes) {
  for (const Field& size : declared.members()) {
    check_size_name(size);
    const auto overridden = overrides.find(size.key());
    const int64_t value = overridden != overrides.end() ? overridden->second : size.size();
    sizes[size.key()] = value;
  }
}

void check_same_state(const Graph& graph, const std::vector<StateVariable>& state, const ir::Module& module) {
  for (const StateVariable& variable : state) {
    const TensorType& main = module.find_state(variable.name)->type;
    if (variable.type == main) continue;
    const auto free = graph.declarations.find(variable.name);
    const auto layer = std::ranges::find_if(graph.nodes, [&](const Node& node) {
      const bool is_direct = variable.name.rfind('.') == node.layer.size();
      return variable.name.starts_with(node.layer + ".") && (is_direct || node.block != nullptr);
    });
    user_error(free != graph.declarations.end() ? free->second : layer->location,
               "all shapes of a plan share one state, but '{}' would be both {} and {}", variable.name,
               to_string(main), to_string(variable.type));
  }
}

/// What a run has to choose a variant by.
void add_variants(const Json& json, const std::string& file, const Sizes& overrides, ir::Module& module) {
  Sizes sizes;
  const Field description(json, file, sizes);
  read_sizes(description["sizes"], overrides, sizes);
  const auto owned = read_blocks(description["blocks"], sizes);
  Blocks blocks;
  for (const auto& block : owned) blocks.push_back(block.get());
  const Graph graph = read_main_graph(description, sizes, blocks);
  const CheckedGraph checked = check_graph(graph);
  if (module.functions.empty()) module.state = checked.state;
  check_same_state(graph, checked.state, module);

  auto& functions = module.functions;
  for (auto& function : build_entries(description["entries"], graph, checked.uses, module)) {
    function->sizes = sizes;
    const auto same_entry = [&](const auto& other) { return other->name == function->name; };
    const auto first = std::ranges::find_if(functions, same_entry);
    const auto end = std::find_if_not(first, functions.end(), same_entry);
    const auto same_inputs = [&](const auto& other) {
      return ir::input_types(*other) == ir::input_types(*function);
    };
    if (std::none_of(first, end, same_inputs)) functions.insert(end, std::move(function));
  }
}

std::string describe(const Sizes& sizes) {
  std::string text;
  for (const auto& [name, value] : sizes)
    text += fmt::format("{}{}={}", text.empty() ? "" : ", ", name, value);
  return text;
}

}  // namespace

ir::Module read_description(std::string_view text, const std::string& file, const SizeOverrides& sizes) {
  const Json json = parse_json(text, file);
  const Sizes none;
  const Field description(json, file, none);
  check_format(description);
  ir::Module module;
  for (const Sizes& overrides : combinations(description["sizes"], sizes)) {
    try {
      add_variants(json, file, overrides, module);
    } catch (const UserError& error) {
      if (overrides.empty()) throw;
      user_error("{} (with {})", error.what(), describe(overrides));
    }
  }
  ir::verify(module);
  return module;
}

}  // namespace gradplan::frontend
