#include "ir/attributes.h"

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
