#pragma once

#include <optional>

#include "frontend/json/json_tree.h"
#include "frontend/json/sizes.h"
#include "support/tensor_type.h"

namespace gradplan::frontend {

using Names = std::vector<std::string>;

/// A part of a description, which may be absent, read as the type that its place calls for. Every fault is a
/// UserError at its line. A getter with a fallback gives that if the field is absent or null.
class Field {
 public:
  /// Borrows `json` and `sizes`.
  Field(const Json& json, const std::string& file, const Sizes& sizes);

  /// Whether it is there and not null.
  explicit operator bool() const { return json_ != nullptr && !is_null(); }
  bool is_null() const { return is<std::monostate>(); }
  bool is_text() const { return is<std::string>(); }
  bool is_list() const { return is<Json::List>(); }
  bool is_object() const { return is<Json::Object>(); }

  const Location& location() const { return location_; }
  const std::string& key() const { return json_->key; }
  /// The same field, with this as the node in its locations and those of its parts.
  Field as_node(std::string node) const;
  /// The same field, whose expressions use these sizes, which it borrows.
  Field with_sizes(const Sizes& sizes) const;

  Field operator[](std::string_view key) const;
  /// An object's members, whose keys must differ. An absent object has none.
  std::vector<Field> members() const;
  void expect_keys(const Names& keys) const;
  std::vector<Field> items() const;
  /// A list's items, or else the field itself.
  std::vector<Field> one_or_more() const;

  const std::string& text() const;
  bool flag(bool fallback) const;
  /// A number, or "inf", "-inf" or "nan".
  double real() const;
  double real(double fallback) const { return *this ? real() : fallback; }
  /// A JSON number or boolean, with its type.
  std::optional<std::variant<bool, int64_t, double>> literal() const;
  /// A whole number, or an expression of sizes.
  int64_t integer() const;
  int64_t integer(int64_t fallback) const { return *this ? integer() : fallback; }
  int64_t size() const { return bounded(integer(), 1); }
  int64_t size(int64_t fallback) const { return *this ? size() : fallback; }
  /// A list of integers, or one by itself.
  std::vector<int64_t> integers(int64_t minimum = -kMaxElements) const;
  std::vector<int64_t> integers_or(std::vector<int64_t> fallback, int64_t minimum = -kMaxElements) const;
  /// The position of the text in `names`. `what` is the kind of thing that they name.
  size_t choice(std::string_view what, const Names& names) const;
  DType dtype() const { return dtype_named(text()); }
  /// "f32[batch,10]", or "f32" for a scalar.
  TensorType type() const;

  template <class... Args>
  void check(bool condition, fmt::format_string<Args...> format, Args&&... args) const {
    user_check(condition, location_, format, std::forward<Args>(args)...);
  }
  /// Reports that the field is not `expected`, such as "a string".
  [[noreturn]] void reject(std::string_view expected) const;

 private:
  template <class T>
  bool is() const {
    return json_ != nullptr && std::holds_alternative<T>(json_->value);
  }
  Field part(const Json* json, std::string label) const;
  int64_t bounded(int64_t value, int64_t minimum) const;
  DType dtype_named(const std::string& name) const;

  const Json* json_;
  const Sizes* sizes_;
  Location location_;
  std::string label_ = "the description";
};

/// The near miss among `names`, or else a list of them if it is short, to end a message about `word`.
std::string hint(std::string_view word, const Names& names);

}  // namespace gradplan::frontend
