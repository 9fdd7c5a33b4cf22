#include <map>
#include <set>
#include <unordered_set>

#include "ir/ops.h"
#include "ir/pauses.h"
#include "ir/text/lexer.h"
#include "ir/text/optional_attributes.h"
#include "ir/text/text.h"

namespace gradplan::ir {
namespace {

std::string spell_name(char sigil, const std::string& name) {
  return sigil + (is_plain_name(name) ? name : quote(name));
}

void append_item(std::string& list, const std::string& item) { list += (list.empty() ? "" : ", ") + item; }

/// Whether a constant operand can be written as a bare number, which the parser types from the op's other
/// operands, or from the result of a `select`.
bool is_literal(const Op& op, size_t index) {
  if (op.def->kind != OpKind::elementwise || !op.operands[index].is(kConstant)) return false;
  if (op.is(kSelect)) return index > 0;
  return op.operands.size() == 2 && !op.operands[1 - index].is(kConstant);
}

class FunctionPrinter {
 public:
  FunctionPrinter(const PrintOptions& options, std::string& out) : options_(options), out_(out) {}

  void print(const Function& function) {
    find_named_uses(function.body);
    std::string inputs;
    std::string outputs;
    for (const auto& op : function.body) {
      if (!op->is(kInput)) continue;
      const std::string& name = op->attributes.text("name");
      taken_.insert(name);
      names_[op->result()] = spell_name('%', name);
      append_item(inputs, names_[op->result()] + ": " + to_string(op->type()));
      if (arrival_of(*op) != 0) inputs += fmt::format(" after {}", arrival_of(*op));
    }
    std::string sizes;
    for (const auto& [name, size] : function.sizes)
      append_item(sizes, fmt::format("{} = {}", is_word(name) ? name : quote(name), size));
    out_ += fmt::format("func {}({}){} {{\n", spell_name('@', function.name), inputs,
                        sizes.empty() ? "" : " sizes(" + sizes + ")");
    print(function.body, "  ");
    for (const auto& op : function.body) {
      if (!op->is(kOutput)) continue;
      const std::string& name = op->attributes.text("name");
      const std::string& value = names_.at(op->operands[0]);
      append_item(outputs, value == spell_name('%', name) ? value : value + " as " + quote(name));
    }
    if (!outputs.empty()) out_ += "  return " + outputs + "\n";
    out_ += "}\n";
  }

 private:
  void find_named_uses(const Block& block) {
    for (const auto& op : block) {
      for (size_t i = 0; i < op->operands.size(); ++i) {
        if (!is_literal(*op, i)) used_by_name_.insert(&op->operands[i].op());
      }
      for (const Block& region : op->regions) find_named_uses(region);
    }
  }

  const std::string& define(Value value) {
    const std::string hint = is_numbered(value->name) ? "" : value->name;
    std::string name = hint;
    while (name.empty() || !taken_.insert(name).second) {
      name = hint.empty() ? std::to_string(next_suffix_[hint]++)
                          : fmt::format("{}.{}", hint, ++next_suffix_[hint]);
    }
    return names_[value] = spell_name('%', name);
  }

  void print(const Block& block, const std::string& indent) {
    for (const auto& op : block) {
      if (op->is(kInput) || op->is(kOutput)) continue;
      if (op->is(kConstant) && !used_by_name_.contains(op.get())) continue;
      print_location(op->location, indent);
      print(*op, indent);
    }
  }

  void print_location(const Location& location, const std::string& indent) {
    if (!options_.locations || location == last_location_) return;
    last_location_ = location;
    out_ += fmt::format("{}loc {}:{}{}\n", indent, quote(location.file), location.line,
                        location.node.empty() ? "" : " " + quote(location.node));
  }

  void print(const Op& op, const std::string& indent) {
    std::string results;
    std::string types;
    for (const Value result : op.all_results()) {
      append_item(results, define(result));
      append_item(types, to_string(result.type()) +
                             (result->layout.empty() ? "" : " layout" + to_string(result->layout)));
    }
    std::string operands;
    for (size_t i = 0; i < op.operands.size(); ++i) {
      const Value operand = op.operands[i];
      append_item(operands,
                  is_literal(op, i) ? to_string(operand.op().attributes.at("value")) : names_.at(operand));
    }
    std::string attributes;
    for (const AttributeSpec& spec : op.def->attributes) {
      if (is_optional(*op.def, spec.name) && op.attributes.integer(spec.name) == 0) continue;
      append_item(attributes, fmt::format("{} = {}", spec.name, to_string(op.attributes.at(spec.name))));
    }
    out_ += indent + (results.empty() ? "" : results + " = ") + std::string(op.def->name);
    if (!operands.empty()) out_ += " " + operands;
    if (!attributes.empty()) out_ += " {" + attributes + "}";
    if (!types.empty()) out_ += " : " + types;
    for (const Block& region : op.regions) {
      out_ += " {\n";
      print(region, indent + "  ");
      out_ += indent + "}";
    }
    out_ += "\n";
  }

  const PrintOptions& options_;
  std::string& out_;
  std::unordered_set<const Op*> used_by_name_;
  ValueMap<std::string> names_;
  std::set<std::string> taken_;
  std::map<std::string, int64_t> next_suffix_;
  std::optional<Location> last_location_;
};

std::string spell(const StateVariable& variable) {
  const Initializer& initializer = variable.initializer;
  std::string arguments = to_string(Attribute(initializer.a));
  if (initializer.kind != Initializer::Kind::constant)
    append_item(arguments, to_string(Attribute(initializer.b)));
  return fmt::format("state {} {}: {} = {}({}){}{}\n", to_string(variable.role),
                     spell_name('@', variable.name), to_string(variable.type), to_string(initializer.kind),
                     arguments, variable.is_sharded() ? " shard_of" + to_string(variable.whole_shape) : "",
                     variable.is_on_host ? " on_host" : "");
}

}  // namespace

std::string print(const Module& module, const PrintOptions& options) {
  std::string out = fmt::format("gpir {}\n", kTextVersion);
  if (!module.state.empty()) out += "\n";
  for (const StateVariable& variable : module.state) out += spell(variable);
  for (const auto& function : module.functions) {
    out += "\n";
    FunctionPrinter(options, out).print(*function);
  }
  return out;
}

}  // namespace gradplan::ir
