#include <algorithm>
#include <map>

#include "ir/ops.h"
#include "ir/pauses.h"
#include "ir/text/lexer.h"
#include "ir/text/optional_attributes.h"
#include "ir/text/text.h"
#include "ir/verifier.h"
#include "support/parse_number.h"
#include "support/suggest.h"

namespace gradplan::ir {
namespace {

using Kind = Token::Kind;

constexpr size_t kMaxRegionDepth = 32;

/// A value, or a bare number that still needs a type.
using ParsedOperand = std::variant<Value, Attribute>;

void add_attributes_of_version_2(const OpDef& def, Attributes& attributes) {
  if (&def == &kReport) attributes.set("shows", "");
  if (&def == &kConv || &def == &kConvInputGrad || &def == &kConvWeightGrad)
    attributes.set("winograd", int64_t{0});
}

class Parser {
 public:
  Parser(std::string_view text, const std::string& file) : lexer_(text, file) {}

  Module parse_module() {
    Module module;
    skip_newlines();
    if (!accept("gpir")) fail(fmt::format("'gpir {}'", kTextVersion));
    const Location at = lexer_.location();
    version_ = parse_integer();
    user_check(version_ >= 1 && version_ <= kTextVersion, at,
               "this is text IR version {}, but this gradplan reads versions 1 to {}", version_,
               kTextVersion);
    for (end_line(); lexer_.peek().kind != Kind::end; end_line()) {
      if (accept("state")) {
        module.state.push_back(parse_state());
      } else {
        if (!accept("func")) fail("'state' or 'func'");
        parse_function(module.add_function(take(Kind::symbol, "a name such as @f")));
      }
    }
    return module;
  }

 private:
  [[noreturn]] void fail(std::string_view expected) const {
    const Token& found = lexer_.peek();
    user_error(lexer_.location(), "expected {}, but found {}", expected,
               found.kind == Kind::end       ? "the end of the file"
               : found.kind == Kind::newline ? "the end of the line"
                                             : quote(found.text));
  }

  bool at(std::string_view text) const {
    const Token& token = lexer_.peek();
    return (token.kind == Kind::word || token.kind == Kind::punctuation) && token.text == text;
  }

  bool accept(std::string_view text) {
    if (!at(text)) return false;
    lexer_.take();
    return true;
  }

  void require(std::string_view text) {
    if (!accept(text)) fail(fmt::format("'{}'", text));
  }

  std::string take(Kind kind, std::string_view what) {
    if (lexer_.peek().kind != kind) fail(what);
    return lexer_.take().text;
  }

  void skip_newlines() {
    while (lexer_.peek().kind == Kind::newline) lexer_.take();
  }

  void end_line() {
    if (lexer_.peek().kind != Kind::end) take(Kind::newline, "the end of the line");
    skip_newlines();
  }

  /// Items with commas between them, up to and including `close`.
  void parse_list(std::string_view close, const std::function<void()>& item) {
    if (accept(close)) return;
    parse_items(item);
    require(close);
  }

  void parse_items(const std::function<void()>& item) {
    for (bool more = true; more; more = accept(",")) item();
  }

  /// Takes a token of `kind` that `convert` accepts.
  template <class Convert>
  auto parse_as(Kind kind, std::string_view what, Convert convert) {
    const auto converted = convert(lexer_.peek().text);
    if (lexer_.peek().kind != kind || !converted) fail(what);
    lexer_.take();
    return *converted;
  }

  int64_t parse_integer() { return parse_as(Kind::number, "a 64-bit integer", parse_number<int64_t>); }
  double parse_real() { return parse_as(Kind::number, "a number", parse_number<double>); }

  Attribute parse_literal() {
    if (parse_number<int64_t>(lexer_.peek().text)) return parse_integer();
    return parse_real();
  }

  Ints parse_ints() {
    Ints values;
    require("[");
    parse_list("]", [&] { values.push_back(parse_integer()); });
    return values;
  }

  /// Integers, unless any is a real.
  Attribute parse_numbers() {
    Ints integers;
    Reals reals;
    require("[");
    parse_list("]", [&] {
      if (const auto integer = parse_number<int64_t>(lexer_.peek().text)) integers.push_back(*integer);
      reals.push_back(parse_real());
    });
    return integers.size() == reals.size() ? Attribute(std::move(integers)) : Attribute(std::move(reals));
  }

  TensorType parse_type() {
    const DType dtype = parse_as(Kind::word, "a type such as f32[2,3]", parse_dtype);
    return {dtype, parse_ints()};
  }

  StateVariable parse_state() {
    StateVariable variable;
    variable.role = parse_as(Kind::word, "a role such as 'parameter'", parse_state_role);
    variable.name = take(Kind::symbol, "a name such as @weight");
    require(":");
    variable.type = parse_type();
    require("=");
    Initializer& initializer = variable.initializer;
    initializer.kind = parse_as(Kind::word, "'constant', 'uniform' or 'normal'", parse_initializer_kind);
    require("(");
    initializer.a = parse_real();
    if (initializer.kind != Initializer::Kind::constant) {
      require(",");
      initializer.b = parse_real();
    }
    require(")");
    if (accept("shard_of")) variable.whole_shape = parse_ints();
    variable.is_on_host = accept("on_host");
    return variable;
  }

  void parse_function(Function& function) {
    Builder builder(function);
    builder_ = &builder;
    values_.clear();
    stated_location_.reset();
    builder.location = lexer_.location();
    require("(");
    parse_list(")", [&] {
      const std::string name = take(Kind::value, "an input such as %x");
      require(":");
      const Value value = input(builder, name, parse_type());
      if (accept("after")) set_arrival(value, parse_integer());
      define(name, value, builder.location);
    });
    if (accept("sizes")) {
      require("(");
      parse_list(")", [&] {
        int64_t& size =
            function
                .sizes[take(lexer_.peek().kind == Kind::string ? Kind::string : Kind::word, "a size's name")];
        require("=");
        size = parse_integer();
      });
    }
    require("{");
    for (end_line(); !accept("}"); end_line()) {
      if (accept("return")) {
        parse_return();
      } else {
        parse_statement();
      }
    }
    builder_ = nullptr;
  }

  void parse_return() {
    builder_->location = lexer_.location();
    parse_items([&] {
      const std::string name = lexer_.peek().text;
      const Value value = parse_value();
      output(accept("as") ? take(Kind::string, "the output's name in quotes") : name, value);
    });
  }

  void define(const std::string& name, Value value, const Location& at) {
    user_check(values_.emplace(name, value).second, at, "%{} is defined twice", name);
    if (!is_numbered(name)) value->name = name;
  }

  Value parse_value() {
    const Location at = lexer_.location();
    const std::string name = take(Kind::value, "a value such as %x");
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    std::vector<std::string> names;
    names.reserve(values_.size());
    for (const auto& entry : values_) names.push_back(entry.first);
    user_error(at, "%{} is not defined{}", name, did_you_mean(name, names));
  }

  const OpDef& parse_op_name() {
    const Location at = lexer_.location();
    const std::string name = take(Kind::word, "an op");
    const OpDef* def = find_op_def(name);
    // These three have syntax of their own.
    if (def != nullptr && def != &kInput && def != &kOutput && def != &kYield) return *def;
    std::vector<std::string> names;
    for (const OpDef* each : all_op_defs()) {
      if (each != def) names.emplace_back(each->name);
    }
    user_error(at, "unknown op '{}'{}", name, did_you_mean(name, names));
  }

  Attribute parse_attribute(const OpDef& def, const std::string& name) {
    const auto spec = std::ranges::find(def.attributes, name, &AttributeSpec::name);
    const AttributeKind kind = spec != def.attributes.end() ? spec->kind : AttributeKind::number;
    if (lexer_.peek().kind == Kind::string) return lexer_.take().text;
    if (kind == AttributeKind::real) return parse_real();
    if (kind == AttributeKind::numbers) return parse_numbers();
    if (kind != AttributeKind::reals) return at("[") ? parse_ints() : parse_literal();
    Reals values;
    require("[");
    parse_list("]", [&] { values.push_back(parse_real()); });
    return values;
  }

  Attributes parse_attributes(const OpDef& def) {
    Attributes attributes;
    parse_list("}", [&] {
      const std::string name = take(Kind::word, "an attribute's name");
      user_check(attributes.find(name) == nullptr, lexer_.location(), "the attribute '{}' is given twice",
                 name);
      require("=");
      attributes.set(name, parse_attribute(def, name));
    });
    return attributes;
  }

  /// Gives each bare number the type of the last value beside it, or else of the result.
  Values resolve(const OpDef& def, const std::vector<ParsedOperand>& parsed,
                 const std::vector<Result>& stated) {
    std::optional<TensorType> type;
    if (&def == &kSelect && !stated.empty()) type = stated[0].type;
    for (size_t i = &def == &kSelect ? 1 : 0; i < parsed.size(); ++i) {
      if (const auto* value = std::get_if<Value>(&parsed[i])) type = value->type();
    }
    Values operands;
    for (const ParsedOperand& operand : parsed) {
      if (const auto* value = std::get_if<Value>(&operand)) {
        operands.push_back(*value);
        continue;
      }
      user_check(type && def.kind == OpKind::elementwise, builder_->location,
                 "a bare number needs an elementwise op and a value to take its type from");
      operands.push_back(builder_->add(kConstant, {}, {{"value", std::get<Attribute>(operand)}}, type)[0]);
    }
    return operands;
  }

  Values parse_region() {
    user_check(builder_->open_blocks().size() - 1 <= kMaxRegionDepth, lexer_.location(),
               "regions nest more than {} deep", kMaxRegionDepth);
    require("{");
    for (end_line(); !accept("yield"); end_line()) parse_statement();
    Values yielded;
    if (lexer_.peek().kind == Kind::value) parse_items([&] { yielded.push_back(parse_value()); });
    end_line();
    require("}");
    return yielded;
  }

  void parse_location() {
    Location location{.file = take(Kind::string, "a file name in quotes")};
    require(":");
    location.line = parse_as(Kind::number, "a line number", parse_number<int>);
    if (lexer_.peek().kind == Kind::string) location.node = lexer_.take().text;
    stated_location_ = location;
  }

  void parse_statement() {
    if (accept("loc")) {
      parse_location();
      return;
    }
    const Location here = lexer_.location();
    const Location origin = stated_location_.value_or(here);
    std::vector<std::string> names;
    if (lexer_.peek().kind == Kind::value) {
      parse_items([&] { names.push_back(take(Kind::value, "a value such as %x")); });
      require("=");
    }
    const OpDef& def = parse_op_name();
    std::vector<ParsedOperand> operands;
    if (lexer_.peek().kind == Kind::value || lexer_.peek().kind == Kind::number) {
      parse_items([&] {
        operands.push_back(lexer_.peek().kind == Kind::number ? ParsedOperand(parse_literal())
                                                              : parse_value());
      });
    }
    Attributes attributes =
        (def.regions == 0 || !def.attributes.empty()) && accept("{") ? parse_attributes(def) : Attributes();
    if (version_ == 1) add_attributes_of_version_2(def, attributes);
    for (const AttributeSpec& spec : def.attributes) {
      if (is_optional(def, spec.name) && attributes.find(spec.name) == nullptr)
        attributes.set(spec.name, int64_t{0});
    }
    std::vector<Result> stated;
    if (accept(":")) {
      parse_items([&] {
        stated.push_back({.type = parse_type(), .layout = accept("layout") ? parse_ints() : Ints()});
      });
    }

    // A fault in the text is reported at its line here, and only then does the op take its stated location.
    builder_->location = here;
    const auto type = def.declares_type && !stated.empty() ? std::optional(stated[0].type) : std::nullopt;
    const size_t first_new = builder_->block().size();
    Values values = resolve(def, operands, stated);
    const std::vector<Builder::RegionBody> regions(def.regions, [&] { return parse_region(); });
    const Values results =
        def.regions > 0 ? builder_->add_with_regions(def, regions, std::move(values), std::move(attributes))
                        : builder_->add(def, std::move(values), std::move(attributes), type);
    for (size_t i = first_new; i < builder_->block().size(); ++i) builder_->block()[i]->location = origin;
    for (const Block& region : builder_->block().back()->regions) region.back()->location = origin;

    user_check(names.size() == results.size() && (stated.empty() || stated.size() == results.size()), here,
               "{} has {} result(s)", def.name, results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      define(names[i], results[i], here);
      if (stated.empty()) continue;
      user_check(stated[i].type == results[i].type(), here, "{}: the result is {}, not {}", def.name,
                 to_string(results[i].type()), to_string(stated[i].type));
      results[i]->layout = stated[i].layout;
    }
  }

  Lexer lexer_;
  int64_t version_ = 0;
  Builder* builder_ = nullptr;
  std::map<std::string, Value> values_;
  std::optional<Location> stated_location_;
};

}  // namespace

Module parse(std::string_view text, const std::string& file) {
  Module module = Parser(text, file).parse_module();
  verify(module);
  return module;
}

}  // namespace gradplan::ir
