#pragma once

#include <string>
#include <string_view>

#include "ir/ir.h"

/// The text form of the IR, described in docs/ir.md. Printing what was parsed from printed text gives the
/// same text.
namespace gradplan::ir {

constexpr int64_t kTextVersion = 2;

struct PrintOptions {
  bool locations = true;
};

std::string print(const Module& module, const PrintOptions& options = {});

/// The data flow as a Graphviz graph, with one cluster for each function.
std::string print_graphviz(const Module& module);

/// Parses and verifies a module. `file` names the text in messages, and in the locations of ops that state
/// none. Throws UserError.
Module parse(std::string_view text, const std::string& file);

}  // namespace gradplan::ir
