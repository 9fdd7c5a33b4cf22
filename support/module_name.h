#pragma once

#include <string_view>

#include "support/error.h"

/// A place in Python has a module, such as `layers.3.mlp`, where one in a description has a node. Its
/// Location keeps that as a node that starts with a dot. Reports show it, and messages need only the line.
namespace gradplan {

inline void set_module(Location& location, std::string_view module) {
  location.node = module.empty() ? "" : "." + std::string(module);
}

/// Empty if it has none.
inline std::string_view module_of(const Location& location) {
  return location.node.starts_with('.') ? std::string_view(location.node).substr(1) : "";
}

/// "model.py:12 in layers.3.mlp"
inline std::string with_module(std::string place, const Location& location) {
  return module_of(location).empty() ? place : place.append(" in ").append(module_of(location));
}

}  // namespace gradplan
