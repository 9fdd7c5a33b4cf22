#include <set>

#include "ir/ops.h"
#include "ir/pauses.h"
#include "ir/text/text.h"

namespace gradplan::ir {
namespace {

/// Lines of text as one Graphviz string, in which nothing that a user wrote has a meaning.
std::string label(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) {
    if (line.empty()) continue;
    if (!text.empty()) text += "\\n";
    for (const char c : line) {
      if (c == '"' || c == '\\') text += '\\';
      text += c == '&' ? "&amp;" : std::string(1, static_cast<unsigned char>(c) < ' ' ? ' ' : c);
    }
  }
  return '"' + text + '"';
}

std::vector<std::string> describe(const Op& op) {
  const Op& root = op.is(kFused) ? op.regions[0].back()->operands[0].op() : op;
  std::vector<std::string> lines{(op.is(kFused) ? "fused " : "") + std::string(root.def->name)};
  if (op.is(kOutput) || op.is(kPause)) lines.push_back(op.attributes.text("name"));
  if (op.is(kWrite)) lines.push_back(op.attributes.text("state"));
  for (const Result& result : op.results) lines.insert(lines.end(), {result.name, to_string(result.type)});
  return lines;
}

}  // namespace

std::string print_graphviz(const Module& module) {
  std::string text = "digraph gradplan {\n  node [shape=box]\n";
  std::unordered_map<const Op*, size_t> numbers;
  size_t clusters = 0;
  for (const auto& function : module.functions) {
    text += fmt::format("  subgraph cluster_{} {{\n    label={}\n", clusters++, label({function->name}));
    for (const auto& op : function->body) {
      if (op->is(kConstant)) continue;
      const size_t number = numbers.emplace(op.get(), numbers.size()).first->second;
      const bool is_boundary = op->is(kInput) || op->is(kRead) || op->def->is_pinned();
      text += fmt::format("    n{} [label={}{}]\n", number, label(describe(*op)),
                          is_boundary ? " shape=ellipse" : "");
      std::set<size_t> sources;
      for_each_use(*op, [&](Value operand) {
        if (numbers.contains(&operand.op())) sources.insert(numbers[&operand.op()]);
      });
      for (const size_t source : sources) text += fmt::format("    n{} -> n{}\n", source, number);
    }
    text += "  }\n";
  }
  return text + "}\n";
}

}  // namespace gradplan::ir
