#include "frontend/json/sizes.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "support/suggest.h"
#include "support/tensor_type.h"

namespace gradplan::frontend {
namespace {

bool is_digit(char letter) { return std::isdigit(static_cast<unsigned char>(letter)) != 0; }
bool is_name_letter(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

class Evaluator {
 public:
  Evaluator(std::string_view text, const Sizes& sizes, const Location& location)
      : text_(text), rest_(text), sizes_(sizes), location_(location) {}

  int64_t sum() {
    int64_t total = accept('-') ? -product() : product();
    while (!rest_.empty()) {
      const bool adds = accept('+');
      expect_syntax(adds || accept('-'));
      total += adds ? product() : -product();
      expect_fit(std::abs(total) <= kMaxElements);
    }
    return total;
  }

 private:
  int64_t product() {
    int64_t total = operand();
    while (true) {
      const bool multiplies = accept('*');
      if (!multiplies && !accept('/')) return total;
      const int64_t next = operand();
      if (multiplies) {
        expect_fit(next == 0 || total <= kMaxElements / next);
        total *= next;
      } else {
        user_check(next != 0 && total % next == 0, location_,
                   "'{}' is not a whole number: it divides {} by {}", text_, total, next);
        total /= next;
      }
    }
  }

  int64_t operand() {
    skip_spaces();
    const std::string_view::const_iterator end =
        std::ranges::find_if(rest_, [](char each) { return !is_name_letter(each) && each != '.'; });
    const std::string word(rest_.begin(), end);
    rest_.remove_prefix(word.size());
    expect_syntax(!word.empty());
    return is_digit(word[0]) ? number(word) : size_named(word);
  }

  int64_t number(const std::string& word) const {
    user_check(std::ranges::all_of(word, is_digit), location_, "'{}' is not a whole number", word);
    int64_t value = 0;
    expect_fit(std::from_chars(word.data(), word.data() + word.size(), value).ec == std::errc() &&
               value <= kMaxElements);
    return value;
  }

  int64_t size_named(const std::string& word) const {
    if (const auto found = sizes_.find(word); found != sizes_.end()) return found->second;
    std::vector<std::string> names;
    for (const auto& entry : sizes_) names.push_back(entry.first);
    user_error(location_, "unknown size '{}'{}", word, did_you_mean(word, names));
  }

  void skip_spaces() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  }

  bool accept(char symbol) {
    skip_spaces();
    const bool found = rest_.starts_with(symbol);
    if (found) rest_.remove_prefix(1);
    return found;
  }

  void expect_syntax(bool holds) const {
    user_check(holds, location_, "'{}' is not a size: write whole numbers and size names, joined by + - * /",
               text_);
  }

  void expect_fit(bool holds) const {
    user_check(holds, location_, "the size '{}' is too large: the limit is 2^48", text_);
  }

  std::string_view text_;
  std::string_view rest_;
  const Sizes& sizes_;
  const Location& location_;
};

}  // namespace

bool is_size_name(std::string_view name) {
  return !name.empty() && !is_digit(name[0]) && std::ranges::all_of(name, is_name_letter);
}

int64_t evaluate_size(std::string_view expression, const Sizes& sizes, const Location& location) {
  return Evaluator(expression, sizes, location).sum();
}

}  // namespace gradplan::frontend
