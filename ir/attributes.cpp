#include "ir/attributes.h"

#include <bit>
#include <cmath>

#include "support/error.h"

namespace gradplan::ir {
namespace {

std::string spell(int64_t value) { return std::to_string(value); }

std::string spell(double value) {
  if (std::isnan(value)) return "nan";
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

std::string spell(const std::string& text) { return quote(text); }

template <class T>
std::string spell(const std::vector<T>& values) {
  std::string text = "[";
  for (const T value : values) text += (text.size() > 1 ? "," : "") + spell(value);
  return text + "]";
}

int64_t bits_of(double value) { return std::bit_cast<int64_t>(std::isnan(value) ? NAN : value); }

}  // namespace

const Attribute* Attributes::find(std::string_view name) const {
  for (const Entry& entry : entries_) {
    if (entry.first == name) return &entry.second;
  }
  return nullptr;
}

const Attribute& Attributes::at(std::string_view name) const {
  const Attribute* attribute = find(name);
  if (attribute == nullptr) internal_error("no attribute '{}'", name);
  return *attribute;
}

void Attributes::set(std::string_view name, Attribute value) {
  for (Entry& entry : entries_) {
    if (entry.first == name) {
      entry.second = std::move(value);
      return;
    }
  }
  entries_.emplace_back(name, std::move(value));
}

std::string to_string(const Attribute& attribute) {
  return std::visit([](const auto& value) { return spell(value); }, attribute);
}

void append_key(std::string& key, int64_t number) {
  key.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void append_key(std::string& key, const Ints& numbers) {
  append_key(key, std::ssize(numbers));
  for (const int64_t number : numbers) append_key(key, number);
}

void append_key(std::string& key, const Attribute& attribute) {
  key += static_cast<char>(attribute.index());
  if (const auto* real = std::get_if<double>(&attribute)) {
    append_key(key, bits_of(*real));
  } else if (const auto* text = std::get_if<std::string>(&attribute)) {
    append_key(key, std::ssize(*text));
    key += *text;
  } else if (const auto* reals = std::get_if<Reals>(&attribute)) {
    append_key(key, std::ssize(*reals));
    for (const double each : *reals) append_key(key, bits_of(each));
  } else if (const auto* integers = std::get_if<Ints>(&attribute)) {
    append_key(key, *integers);
  } else {
    append_key(key, std::get<int64_t>(attribute));
  }
}

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') {
      quoted += {'\\', c};
    } else if (static_cast<unsigned char>(c) < 0x20 || c == 0x7f) {
      quoted += fmt::format("\\x{:02x}", static_cast<int>(c));
    } else {
      quoted += c;
    }
  }
  return quoted + "\"";
}

}  // namespace gradplan::ir
