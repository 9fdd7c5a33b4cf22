#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gradplan::runtime::cuda {

/// What the trial of one launch has found.
struct Verdict {
  struct Attempt {
    std::string way;
    std::string fault;        ///< Why it was rejected, or empty.
    double microseconds = 0;  ///< 0 if it was not timed.
  };

  std::string way;  ///< The winner. Empty if the last attempt has cut the trial short.
  std::vector<Attempt> attempts;

  bool accepts(std::string_view name) const;

  /// One line, with tabs between its fields. A JSON parser would add an eighth to the runtime's size.
  std::string text() const;
  /// Nothing if the text is damaged.
  static std::optional<Verdict> parse(const std::string& text);
};

// The user's cache holds verdicts, which processes share. One that cannot be read counts as missing, and one
// that cannot be written is not kept.

std::optional<Verdict> find_verdict(uint64_t key);
/// Unless it `replaces`, it gives way to one that another process has stored meanwhile.
void store_verdict(uint64_t key, const Verdict& verdict, bool replaces);

}  // namespace gradplan::runtime::cuda
