#include "frontend/json/field.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "support/suggest.h"

namespace gradplan::frontend {
namespace {

constexpr size_t kMaxListedNames = 16;

std::string describe(const Json& json) {
  if (const auto* text = std::get_if<std::string>(&json.value)) return fmt::format("the string '{}'", *text);
  if (const auto* integer = std::get_if<int64_t>(&json.value)) return std::to_string(*integer);
  if (const auto* real = std::get_if<double>(&json.value)) return fmt::format("{}", *real);
  if (const auto* flag = std::get_if<bool>(&json.value)) return *flag ? "true" : "false";
  if (std::holds_alternative<Json::List>(json.value)) return "a list";
  return std::holds_alternative<Json::Object>(json.value) ? "an object" : "null";
}

}  // namespace

std::string hint(std::string_view word, const Names& names) {
  std::string text = did_you_mean(word, names);
  if (!text.empty() || names.size() > kMaxListedNames) return text;
  for (const std::string& name : names) text += (text.empty() ? "; the choices are " : ", ") + name;
  return text;
}

Field::Field(const Json& json, const std::string& file, const Sizes& sizes)
    : json_(&json), sizes_(&sizes), location_{file, json.line} {}

Field Field::as_node(std::string node) const {
  Field field = *this;
  field.location_.node = std::move(node);
  return field;
}

Field Field::with_sizes(const Sizes& sizes) const {
  Field field = *this;
  field.sizes_ = &sizes;
  return field;
}

Field Field::part(const Json* json, std::string label) const {
  Field field = *this;
  field.json_ = json;
  field.label_ = std::move(label);
  if (json != nullptr) field.location_.line = json->line;
  return field;
}

void Field::reject(std::string_view expected) const {
  check(json_ != nullptr, "{} is missing: it must be {}", label_, expected);
  user_error(location_, "{} must be {}, but is {}", label_, expected, describe(*json_));
}

Field Field::operator[](std::string_view key) const {
  if (!is_object()) reject("an object");
  const auto found = std::ranges::find(json_->children, key, &Json::key);
  return part(found != json_->children.end() ? &*found : nullptr, fmt::format("'{}'", key));
}

std::vector<Field> Field::members() const {
  std::vector<Field> fields;
  if (json_ == nullptr) return fields;
  if (!is_object()) reject("an object");
  std::set<std::string_view> seen;
  for (const Json& member : json_->children) {
    fields.push_back(part(&member, fmt::format("'{}'", member.key)));
    fields.back().check(seen.insert(member.key).second, "duplicate key '{}'", member.key);
  }
  return fields;
}

void Field::expect_keys(const Names& keys) const {
  for (const Field& member : members()) {
    if (std::ranges::find(keys, member.key()) != keys.end()) continue;
    user_error(member.location(), "unknown key '{}'{}", member.key(), hint(member.key(), keys));
  }
}

std::vector<Field> Field::items() const {
  if (!is_list()) reject("a list");
  const std::string label = label_.starts_with("each ") ? label_ : "each item of " + label_;
  std::vector<Field> fields;
  fields.reserve(json_->children.size());
  for (const Json& item : json_->children) fields.push_back(part(&item, label));
  return fields;
}

std::vector<Field> Field::one_or_more() const { return is_list() ? items() : std::vector{*this}; }

const std::string& Field::text() const {
  if (!is_text()) reject("a string");
  return std::get<std::string>(json_->value);
}

bool Field::flag(bool fallback) const {
  if (!*this) return fallback;
  if (!is<bool>()) reject("true or false");
  return std::get<bool>(json_->value);
}

double Field::real() const {
  if (is<double>()) return std::get<double>(json_->value);
  if (is<int64_t>()) return static_cast<double>(std::get<int64_t>(json_->value));
  if (is_text() && text() == "inf") return std::numeric_limits<double>::infinity();
  if (is_text() && text() == "-inf") return -std::numeric_limits<double>::infinity();
  if (is_text() && text() == "nan") return std::numeric_limits<double>::quiet_NaN();
  reject("a number");
}

std::optional<std::variant<bool, int64_t, double>> Field::literal() const {
  if (is<bool>()) return std::get<bool>(json_->value);
  if (is<int64_t>()) return std::get<int64_t>(json_->value);
  if (is<double>() || (is_text() && (text() == "inf" || text() == "-inf" || text() == "nan"))) return real();
  return std::nullopt;
}

int64_t Field::integer() const {
  if (is<int64_t>()) return std::get<int64_t>(json_->value);
  if (is_text()) return evaluate_size(text(), *sizes_, location_);
  if (!is<double>() || real() != std::floor(real())) reject("a whole number");
  check(std::abs(real()) <= kMaxElements, "{} is too large: {}; the limit is 2^48", label_, real());
  return static_cast<int64_t>(real());
}

int64_t Field::bounded(int64_t value, int64_t minimum) const {
  check(value >= minimum, "{} must be {}, but is {}", label_,
        minimum == 1 ? "positive" : fmt::format("at least {}", minimum), value);
  check(value <= kMaxElements, "{} is too large: {}; the limit is 2^48", label_, value);
  return value;
}

std::vector<int64_t> Field::integers(int64_t minimum) const {
  std::vector<int64_t> values;
  for (const Field& item : one_or_more()) values.push_back(item.bounded(item.integer(), minimum));
  return values;
}

std::vector<int64_t> Field::integers_or(std::vector<int64_t> fallback, int64_t minimum) const {
  return *this ? integers(minimum) : std::move(fallback);
}

size_t Field::choice(std::string_view what, const Names& names) const {
  const auto found = std::ranges::find(names, text());
  if (found == names.end()) user_error(location_, "unknown {} '{}'{}", what, text(), hint(text(), names));
  return found - names.begin();
}

DType Field::dtype_named(const std::string& name) const {
  const std::optional<DType> dtype = parse_dtype(name);
  check(!dtype || !is_narrow(*dtype), "a description has no {} tensors; compile it with --precision bf16",
        name);
  if (dtype) return *dtype;
  Names names = dtype_names();
  std::erase_if(names, [](const std::string& each) { return is_narrow(*parse_dtype(each)); });
  user_error(location_, "unknown dtype '{}'{}", name, hint(name, names));
}

TensorType Field::type() const {
  constexpr std::string_view kExpected = "a type such as \"f32[batch,10]\"";
  if (!is_text()) reject(kExpected);
  const size_t bracket = text().find('[');
  TensorType type{dtype_named(text().substr(0, bracket)), {}};
  if (bracket == std::string::npos) return type;
  if (!text().ends_with(']')) reject(kExpected);
  const std::string_view list = std::string_view(text()).substr(bracket + 1, text().size() - bracket - 2);
  for (size_t begin = 0; !list.empty() && begin <= list.size();) {
    const size_t end = std::min(list.find(',', begin), list.size());
    type.shape.push_back(evaluate_size(list.substr(begin, end - begin), *sizes_, location_));
    check(type.shape.back() > 0, "each size in '{}' must be positive, but one is {}", text(),
          type.shape.back());
    begin = end + 1;
  }
  check(is_valid_shape(type.shape), "{} is too large: the limit is 2^48 elements", to_string(type));
  return type;
}

}  // namespace gradplan::frontend
