#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "support/error.h"

namespace gradplan::ir {

struct Token {
  enum class Kind : uint8_t {
    word,    ///< add
    value,   ///< %x or %"any text"
    symbol,  ///< @f or @"any text"
    number,  ///< -1.5e3, inf, nan
    string,  ///< "any text"
    punctuation,
    newline,
    end,
  };
  Kind kind = Kind::end;
  std::string text;  ///< Without its sigil, quotes and escapes.
  int line = 1;
};

/// Whether a name can follow % or @ with no quotes.
bool is_plain_name(std::string_view name);
/// Whether `name` can be written with neither a sigil nor quotes.
bool is_word(std::string_view name);
/// Whether `name` is only digits, like the %7 that stands for a value without a name.
bool is_numbered(std::string_view name);

/// Splits text IR into tokens, one ahead of the parser. Throws UserError.
class Lexer {
 public:
  Lexer(std::string_view text, std::string file);

  const Token& peek() const { return token_; }
  Token take();
  /// Where the next token is.
  Location location() const { return {file_, token_.line}; }

 private:
  Token scan();
  std::string scan_string();
  std::string scan_while(bool (*accept)(char));

  std::string_view rest_;
  std::string file_;
  int line_ = 1;
  Token token_;
};

}  // namespace gradplan::ir
