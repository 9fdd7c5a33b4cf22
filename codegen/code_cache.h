#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace gradplan::codegen {

/// Kernels' code on disk, which processes share. It is only ever a shortcut: an entry that is damaged or
/// cannot be read counts as missing, and one that cannot be written is not kept. Any thread may use it.
class CodeCache {
 public:
  /// `compiler` must differ between any two compilers whose code may differ.
  CodeCache(std::filesystem::path directory, std::string compiler);

  std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view code) const;
  /// Removes the entries that were used longest ago, if there are too many. It looks only now and then.
  void evict() const;

 private:
  std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path directory_;
  std::string compiler_;
};

}  // namespace gradplan::codegen
