#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gradplan::simulator::ptx {

struct Token {
  /// A word keeps its dots: `.reg`, `%tid.x` and `ld.global.f32` are one each.
  enum class Kind : uint8_t { word, number, string, punctuation, end };

  Kind kind = Kind::end;
  std::string_view text;
  int line = 0;
};

struct Tokens {
  std::vector<Token> code;      ///< The last one is Kind::end.
  std::vector<Token> comments;  ///< What follows each `//`.
};

/// The tokens point into `text`.
Tokens tokenize(std::string_view text);

/// Throws a Fault of kind invalid_ptx.
[[noreturn]] void reject(int line, const std::string& message);

}  // namespace gradplan::simulator::ptx
