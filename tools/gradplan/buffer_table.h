#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "passes/memory/packing.h"

/// The CSV files of `gradplan pack`.
namespace gradplan::commands {

struct BufferTable {
  std::vector<std::string> ids;
  std::vector<passes::Lifetime> lifetimes;
};

/// Reads the columns id, lower, upper and size, in any order. Throws UserError, which names `path` and the
/// line.
BufferTable read_buffer_table(std::string_view text, const std::string& path);

/// Those columns, and then `offset`.
std::string print_buffer_table(const BufferTable& table, const passes::Packing& packing);

}  // namespace gradplan::commands
