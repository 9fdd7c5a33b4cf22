#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace gradplan::ir {

using Ints = std::vector<int64_t>;
using Reals = std::vector<double>;
using Attribute = std::variant<int64_t, double, std::string, Ints, Reals>;

/// In the order of Attribute's alternatives, then `number` for an integer or a real, and `numbers` for a list
/// of either.
enum class AttributeKind : uint8_t { integer, real, text, ints, reals, number, numbers };

/// An op's compile-time arguments. The getters expect what the op's definition declares.
class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries) : entries_(entries) {}

  const Attribute* find(std::string_view name) const;
  const Attribute& at(std::string_view name) const;
  void set(std::string_view name, Attribute value);

  int64_t integer(std::string_view name) const { return std::get<int64_t>(at(name)); }
  double real(std::string_view name) const { return std::get<double>(at(name)); }
  const std::string& text(std::string_view name) const { return std::get<std::string>(at(name)); }
  const Ints& ints(std::string_view name) const { return std::get<Ints>(at(name)); }
  const Reals& reals(std::string_view name) const { return std::get<Reals>(at(name)); }

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
};

/// The text form. It is exact: equal text means equal bits, up to a NaN's payload.
std::string to_string(const Attribute& attribute);
/// Appends bytes that are equal for two attributes exactly if their texts are. Far quicker than the text.
void append_key(std::string& key, const Attribute& attribute);
void append_key(std::string& key, int64_t number);
void append_key(std::string& key, const Ints& numbers);
/// `text` in double quotes, with quotes, backslashes and control characters escaped.
std::string quote(std::string_view text);

}  // namespace gradplan::ir
