#include "simulator/ptx/parser.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <sstream>

#include "simulator/ptx/lexer.h"

namespace gradplan::simulator::ptx {
namespace {

template <class T, class... Base>
T parse_number(std::string_view text, int line, Base... base) {
  T value{};
  const auto result = std::from_chars(text.begin(), text.end(), value, base...);
  if (result.ec != std::errc{} || result.ptr != text.end())
    reject(line, fmt::format("bad number '{}'", text));
  return value;
}

Operand parse_literal(std::string_view text, int line) {
  const auto digits = [&](Operand::Kind kind, size_t prefix, int base) {
    return Operand{.kind = kind, .value = parse_number<Bits>(text.substr(prefix), line, base)};
  };
  if (text.starts_with("0f") || text.starts_with("0F")) return digits(Operand::Kind::f32, 2, 16);
  if (text.starts_with("0d") || text.starts_with("0D")) return digits(Operand::Kind::f64, 2, 16);
  if (text.find('.') != std::string_view::npos) {
    return {.kind = Operand::Kind::f64, .value = std::bit_cast<Bits>(parse_number<double>(text, line))};
  }
  if (text.ends_with('U')) text.remove_suffix(1);
  if (text.starts_with("0x") || text.starts_with("0X")) return digits(Operand::Kind::integer, 2, 16);
  if (text.starts_with("0b")) return digits(Operand::Kind::integer, 2, 2);
  return digits(Operand::Kind::integer, 0, text.starts_with('0') ? 8 : 10);
}

/// `// gradplan.arguments KERNEL r:1024 w:4096 rw:16`
void parse_argument_ranges(const Token& comment, Module& module) {
  if (comment.text.find("gradplan.arguments") == std::string_view::npos) return;
  std::istringstream words{std::string(comment.text)};
  std::string word;
  std::string kernel;
  if (!(words >> word) || word != "gradplan.arguments") return;
  if (!(words >> kernel) || module.argument_ranges.contains(kernel)) {
    reject(comment.line, "gradplan.arguments must name a kernel, and each only once");
  }
  std::vector<ArgumentRange>& ranges = module.argument_ranges[kernel];
  while (words >> word) {
    const std::string access = word.substr(0, word.find(':'));
    if (access == word || (access != "r" && access != "w" && access != "rw")) {
      reject(comment.line, fmt::format("expected r:BYTES, w:BYTES or rw:BYTES but found '{}'", word));
    }
    ranges.push_back({.readable = access != "w",
                      .writable = access != "r",
                      .bytes = parse_number<uint64_t>(word.substr(access.size() + 1), comment.line)});
  }
}

class Parser {
 public:
  explicit Parser(const std::vector<Token>& tokens) : tokens_(tokens) {}

  Module parse_module() {
    Module module;
    parse_header(module);
    while (peek().kind != Token::Kind::end) {
      if (skip_annotation()) continue;
      const bool external = accept(".extern");
      if (!accept(".visible")) accept(".weak");
      if (peek().text == ".entry" || peek().text == ".func") {
        parse_function(module);
      } else {
        module.variables.push_back(parse_variable());
        module.variables.back().external = external;
        expect(";");
      }
    }
    return module;
  }

 private:
  const Token& peek() const { return tokens_[position_]; }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    reject(peek().line, fmt::format("expected {} but found '{}'", wanted, peek().text));
  }

  bool accept(std::string_view text) {
    if (peek().text != text) return false;
    ++position_;
    return true;
  }

  void expect(std::string_view text) {
    if (!accept(text)) unexpected(fmt::format("'{}'", text));
  }

  std::string_view take(Token::Kind kind, std::string_view wanted) {
    if (peek().kind != kind) unexpected(wanted);
    return tokens_[position_++].text;
  }

  std::string take_name() { return std::string(take(Token::Kind::word, "a name")); }

  uint64_t take_count() {
    const int line = peek().line;
    return parse_number<uint32_t>(take(Token::Kind::number, "a number"), line);
  }

  /// Takes the next token if it is a dot and a word that `parse` knows.
  template <class T>
  std::optional<T> accept_suffix(std::optional<T> (*parse)(std::string_view)) {
    const std::optional<T> value = peek().text.starts_with('.') ? parse(peek().text.substr(1)) : std::nullopt;
    if (value) ++position_;
    return value;
  }

  /// Skips debug information or a hint for the optimiser.
  bool skip_annotation() {
    const int line = peek().line;
    if (accept(".file") || accept(".loc")) {
      while (peek().line == line && peek().kind != Token::Kind::end) ++position_;
    } else if (accept(".section")) {
      while (!accept("}") && peek().kind != Token::Kind::end) ++position_;
    } else if (accept(".pragma")) {
      take(Token::Kind::string, "a string");
      expect(";");
    } else {
      return false;
    }
    return true;
  }

  void parse_header(Module& module) {
    const int line = peek().line;
    expect(".version");
    const std::string_view version = take(Token::Kind::number, "a version");
    const size_t dot = version.find('.');
    if (dot == std::string_view::npos) reject(line, "the version needs a dot");
    module.version = 10 * parse_number<uint8_t>(version.substr(0, dot), line) +
                     parse_number<uint8_t>(version.substr(dot + 1), line);

    expect(".target");
    if (!peek().text.starts_with("sm_")) unexpected("a target such as sm_80");
    std::string_view target = take(Token::Kind::word, "a target").substr(3);
    module.target_is_exact = target.ends_with('a');
    if (module.target_is_exact) target.remove_suffix(1);
    module.target = parse_number<int>(target, line);
    if (accept(",")) expect("debug");

    expect(".address_size");
    expect("64");
  }

  Variable parse_variable() {
    Variable variable{.line = peek().line};
    const std::optional<Space> space = accept_suffix(parse_space);
    if (!space) unexpected("a declaration");
    variable.space = *space;
    const uint64_t alignment = accept(".align") ? take_count() : 0;
    const std::optional<ScalarType> type = accept_suffix(parse_scalar_type);
    if (!type) unexpected("a scalar type");
    variable.type = *type;
    variable.alignment = std::max<uint64_t>({alignment, type->bytes(), 1});
    if (accept(".ptr")) {
      accept_suffix(parse_space);
      if (accept(".align")) take_count();
    }
    parse_declarator(variable);
    return variable;
  }

  void parse_declarator(Variable& variable) {
    variable.name = take_name();
    variable.bytes = variable.type.bytes();
    variable.register_count.reset();
    if (accept("<")) {
      variable.register_count = take_count();
      expect(">");
    } else if (accept("[")) {
      variable.bytes *= peek().text == "]" ? 0 : take_count();
      expect("]");
    }
    if (accept("=")) variable.initializer = accept("{") ? parse_operands("}") : std::vector{parse_operand()};
  }

  std::vector<Variable> parse_parameters() {
    std::vector<Variable> parameters;
    if (!accept("(")) return parameters;
    while (!accept(")")) {
      if (!parameters.empty()) expect(",");
      parameters.push_back(parse_variable());
    }
    return parameters;
  }

  Extent parse_extent() {
    Extent extent{1, 1, 1};
    for (uint32_t& size : extent) {
      size = static_cast<uint32_t>(take_count());
      if (!accept(",")) break;
    }
    return extent;
  }

  void parse_function(Module& module) {
    Function function{.line = peek().line};
    function.is_kernel = take_name() == ".entry";
    function.results = parse_parameters();
    function.name = take_name();
    if (function.name.find('.') != std::string::npos) reject(function.line, "a name may not hold a dot");
    function.parameters = parse_parameters();
    while (!accept("{")) {
      if (accept(";")) return;
      if (accept(".reqntid")) {
        function.required_threads = parse_extent();
      } else if (accept(".maxntid")) {
        function.max_threads = parse_extent();
      } else if (accept(".minnctapersm") || accept(".maxnreg")) {
        take_count();
      } else if (!accept(".noreturn") && !skip_annotation()) {
        unexpected("'{'");
      }
    }
    function.body = parse_body();
    module.functions.push_back(std::move(function));
  }

  std::vector<Statement> parse_body() {
    std::vector<Statement> body;
    while (!accept("}")) {
      const int line = peek().line;
      if (skip_annotation()) continue;
      if (accept("{")) {
        body.push_back({.kind = Statement::Kind::scope, .line = line, .body = parse_body()});
      } else if (peek().text.starts_with('.')) {
        Statement declaration{.kind = Statement::Kind::variable, .line = line, .variable = parse_variable()};
        body.push_back(declaration);
        while (accept(",")) {
          parse_declarator(declaration.variable);
          body.push_back(declaration);
        }
        expect(";");
      } else {
        body.push_back(parse_label_or_instruction());
      }
    }
    return body;
  }

  Statement parse_label_or_instruction() {
    Statement statement{.line = peek().line};
    if (accept("@")) statement.guard = parse_operand();
    statement.name = take(Token::Kind::word, "an instruction");
    if (accept(":")) {
      statement.kind = accept(".branchtargets") ? Statement::Kind::branch_targets : Statement::Kind::label;
      if (statement.kind == Statement::Kind::branch_targets) statement.operands = parse_operands(";");
      return statement;
    }
    while (!accept(";")) {
      if (!statement.operands.empty()) expect(",");
      statement.operands.push_back(parse_operand());
      if (statement.operands.size() == 1 && accept("|")) statement.second_result = parse_operand();
    }
    return statement;
  }

  std::vector<Operand> parse_operands(std::string_view closer) {
    std::vector<Operand> operands;
    while (!accept(closer)) {
      if (!operands.empty()) expect(",");
      operands.push_back(parse_operand());
    }
    return operands;
  }

  Operand parse_operand() {
    if (accept("{")) return {.kind = Operand::Kind::list, .elements = parse_operands("}")};
    if (accept("(")) return {.kind = Operand::Kind::list, .elements = parse_operands(")")};
    if (accept("[")) {
      Operand address = parse_operand();
      address.kind = Operand::Kind::address;
      expect("]");
      return address;
    }
    if (peek().kind == Token::Kind::number || peek().text == "-") return parse_signed_literal();
    Operand operand{.negated = accept("!")};
    operand.name = take(Token::Kind::word, "an operand");
    if (accept("+") || peek().text == "-") operand.value = parse_signed_literal().value;
    return operand;
  }

  Operand parse_signed_literal() {
    const bool negative = accept("-");
    const int line = peek().line;
    Operand literal = parse_literal(take(Token::Kind::number, "a number"), line);
    if (negative && literal.kind == Operand::Kind::integer) {
      literal.value = -literal.value;
    } else if (negative) {
      literal.value ^= Bits{1} << (literal.kind == Operand::Kind::f32 ? 31 : 63);
    }
    return literal;
  }

  const std::vector<Token>& tokens_;
  size_t position_ = 0;
};

}  // namespace

Module parse(std::string_view text) {
  const Tokens tokens = tokenize(text);
  Module module = Parser(tokens.code).parse_module();
  for (const Token& comment : tokens.comments) parse_argument_ranges(comment, module);
  return module;
}

}  // namespace gradplan::simulator::ptx
