#include "support/cache_folder.h"

#include <cstdlib>

namespace gradplan {

std::optional<std::filesystem::path> cache_folder() {
  for (const auto& [variable, folder] :
       {std::pair("GRADPLAN_CACHE_DIR", ""), {"XDG_CACHE_HOME", "gradplan"}, {"HOME", ".cache/gradplan"}}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && *root != '\0') return std::filesystem::path(root) / folder;
  }
  return std::nullopt;
}

}  // namespace gradplan
