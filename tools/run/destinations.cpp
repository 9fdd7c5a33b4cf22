#include "tools/run/destinations.h"

#include <filesystem>

#include "tools/run/inputs.h"

namespace gradplan::run {

void check_destinations(const Arguments& arguments, const io::Checkpoint& loaded) {
  std::vector<std::pair<std::string, std::string>> taken{{"the plan", arguments.plan}};
  for (const auto& [name, place] : arguments.inputs)
    taken.emplace_back("--input " + name, locate_input(place).path);
  const auto claim = [&](const char* flag, const std::optional<std::string>& path) {
    if (!path) return;
    for (const auto& [owner, other] : taken) {
      user_check(!is_same_file(*path, other), "{} and {} are the same file, '{}'", flag, owner, *path);
    }
    check_writable(*path);
    taken.emplace_back(flag, *path);
  };

  // Several files cannot be replaced at one stroke, so a state is always saved as one.
  for (const std::string& shard : loaded.shards) taken.emplace_back("a shard of --state", shard);
  if (!loaded.shards.empty()) taken.emplace_back("the index of --state", loaded.path);
  if (std::error_code ignored;
      arguments.save_state && std::filesystem::is_directory(*arguments.save_state, ignored)) {
    user_error("--save-state writes one file, but '{}' is a folder; name a file, such as '{}'",
               *arguments.save_state,
               (std::filesystem::path(*arguments.save_state) / "model.safetensors").string());
  }
  claim("--save-state", arguments.save_state);  // It alone may replace the --state file.
  if (arguments.state) taken.emplace_back("--state", loaded.path);
  claim("--output", arguments.output);
  claim("--trace", arguments.trace);
}

}  // namespace gradplan::run
