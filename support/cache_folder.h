#pragma once

#include <filesystem>
#include <optional>

namespace gradplan {

/// Where this user's caches lie, if the environment names a place. It may not exist yet.
std::optional<std::filesystem::path> cache_folder();

}  // namespace gradplan
