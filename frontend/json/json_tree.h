#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace gradplan::frontend {

/// A JSON value that knows its line. An object keeps its members in order, duplicates included.
struct Json {
  struct List {};
  struct Object {};

  std::variant<std::monostate, bool, int64_t, double, std::string, List, Object> value;
  std::vector<Json> children;
  std::string key;  ///< If it is a member of an object.
  int line = 0;     ///< Of its key, if it has one.
};

/// Accepts comments and a byte order mark. Throws UserError for bad syntax or extreme nesting.
Json parse_json(std::string_view text, const std::string& file);

}  // namespace gradplan::frontend
