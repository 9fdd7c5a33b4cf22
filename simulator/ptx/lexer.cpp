#include "simulator/ptx/lexer.h"

#include <algorithm>
#include <cctype>

#include "simulator/fault.h"

namespace gradplan::simulator::ptx {
namespace {

bool is_word_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '$' || c == '%' || c == '.';
}

size_t word_length(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    if (is_word_character(text[length])) {
      ++length;
    } else if (text.substr(length).starts_with("::")) {
      length += 2;
    } else {
      break;
    }
  }
  return length;
}

size_t length_through(std::string_view text, std::string_view closer, int line) {
  const size_t position = text.find(closer, closer.size());
  if (position == std::string_view::npos) reject(line, fmt::format("no closing {}", closer));
  return position + closer.size();
}

}  // namespace

void reject(int line, const std::string& message) {
  fault(FaultKind::invalid_ptx, "PTX line {}: {}", line, message);
}

Tokens tokenize(std::string_view text) {
  Tokens tokens;
  int line = 1;
  while (!text.empty()) {
    const auto first = static_cast<unsigned char>(text[0]);
    size_t length = 1;
    if (text.starts_with("//")) {
      length = std::min(text.find('\n'), text.size());
      tokens.comments.push_back({Token::Kind::string, text.substr(2, length - 2), line});
    } else if (text.starts_with("/*")) {
      length = length_through(text, "*/", line);
    } else if (first == '"') {
      length = length_through(text, "\"", line);
      tokens.code.push_back({Token::Kind::string, text.substr(0, length), line});
    } else if (is_word_character(text[0])) {
      length = word_length(text);
      const auto kind = std::isdigit(first) != 0 ? Token::Kind::number : Token::Kind::word;
      tokens.code.push_back({kind, text.substr(0, length), line});
    } else if (std::ispunct(first) != 0) {
      tokens.code.push_back({Token::Kind::punctuation, text.substr(0, 1), line});
    } else if (std::isspace(first) == 0) {
      reject(line, fmt::format("unexpected byte {:#04x}", first));
    }
    line += static_cast<int>(std::ranges::count(text.substr(0, length), '\n'));
    text.remove_prefix(length);
  }
  tokens.code.push_back({Token::Kind::end, "the end of the text", line});
  return tokens;
}

}  // namespace gradplan::simulator::ptx
