#include "ir/text/lexer.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

namespace gradplan::ir {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_char(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.'; }
bool is_number_char(char c) { return is_name_char(c) || c == '-' || c == '+'; }
bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r'; }

}  // namespace

bool is_plain_name(std::string_view name) { return !name.empty() && std::ranges::all_of(name, is_name_char); }

bool is_word(std::string_view name) {
  return is_plain_name(name) && !is_digit(name[0]) && name != "inf" && name != "nan";
}

bool is_numbered(std::string_view name) { return std::ranges::all_of(name, is_digit); }

Lexer::Lexer(std::string_view text, std::string file) : rest_(text), file_(std::move(file)) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (rest_.starts_with(kByteOrderMark)) rest_.remove_prefix(kByteOrderMark.size());
  token_ = scan();
}

Token Lexer::take() { return std::exchange(token_, scan()); }

Token Lexer::scan() {
  using enum Token::Kind;
  scan_while(is_blank);
  if (rest_.starts_with("//")) scan_while([](char c) { return c != '\n'; });
  if (rest_.empty()) return {end, "", line_};

  const char first = rest_.front();
  if (first == '"') return {string, scan_string(), line_};
  if (is_digit(first) || first == '-') return {number, scan_while(is_number_char), line_};
  if (is_name_char(first)) {
    std::string text = scan_while(is_name_char);
    return {is_word(text) ? word : number, std::move(text), line_};
  }
  rest_.remove_prefix(1);
  if (first == '\n') return {newline, "", line_++};
  if (first == '%' || first == '@') {
    const bool quoted = rest_.starts_with('"');
    std::string name = quoted ? scan_string() : scan_while(is_name_char);
    user_check(quoted || !name.empty(), {file_, line_}, "expected a name after '{}'", first);
    return {first == '%' ? value : symbol, std::move(name), line_};
  }
  user_check(std::string_view("()[]{},:=").find(first) != std::string_view::npos, {file_, line_},
             "unexpected character (byte 0x{:02x})", static_cast<unsigned char>(first));
  return {punctuation, {first}, line_};
}

std::string Lexer::scan_string() {
  rest_.remove_prefix(1);
  std::string text;
  while (true) {
    text += scan_while([](char c) { return c != '"' && c != '\\' && c != '\n'; });
    if (rest_.starts_with('"')) break;
    user_check(rest_.size() > 1 && rest_[0] == '\\', {file_, line_}, "a string is not closed");
    if (rest_[1] == '"' || rest_[1] == '\\') {
      text += rest_[1];
      rest_.remove_prefix(2);
      continue;
    }
    unsigned char byte = 0;
    const bool is_hex = rest_.size() >= 4 && rest_[1] == 'x' &&
                        std::from_chars(&rest_[2], &rest_[2] + 2, byte, 16).ptr == &rest_[2] + 2;
    user_check(is_hex, {file_, line_}, R"(the escapes in a string are \", \\ and \xHH)");
    text += static_cast<char>(byte);
    rest_.remove_prefix(4);
  }
  rest_.remove_prefix(1);
  return text;
}

std::string Lexer::scan_while(bool (*accept)(char)) {
  std::string text(rest_.begin(), std::ranges::find_if_not(rest_, accept));
  rest_.remove_prefix(text.size());
  return text;
}

}  // namespace gradplan::ir
