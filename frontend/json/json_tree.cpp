#include "frontend/json/json_tree.h"

#include <nlohmann/json.hpp>

#include "support/error.h"

namespace gradplan::frontend {
namespace {

constexpr size_t kMaxDepth = 64;

/// How far the parser has read.
struct Progress {
  int line = 1;
  int token_line = 1;  ///< Of the last character that is not a space: the parser reads past a number's end.
};

/// The parser gives no positions with its events, so its input keeps count.
class CountingIterator {
 public:
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = const char&;

  CountingIterator(const char* position, Progress& progress) : position_(position), progress_(&progress) {}

  reference operator*() const { return *position_; }
  bool operator==(const CountingIterator&) const = default;

  CountingIterator& operator++() {
    const char passed = *position_++;
    if (passed == '\n') {
      ++progress_->line;
    } else if (passed != ' ' && passed != '\t' && passed != '\r') {
      progress_->token_line = progress_->line;
    }
    return *this;
  }

 private:
  const char* position_;
  Progress* progress_;
};

/// The library's message, less its own prefixes and its echo of raw input, which may be long or binary.
std::string cause_of(const nlohmann::json::exception& error, const std::string& token) {
  std::string cause = error.what();
  const std::string echo = "; last read: '" + token + "'";
  if (const size_t at = cause.find(echo); at != std::string::npos) cause.erase(at, echo.size());
  const size_t dash = cause.find(" - ");
  return cause.substr(dash != std::string::npos ? dash + 3 : cause.find("] ") + 2);
}

/// Receives the parser's events.
class TreeBuilder {
 public:
  TreeBuilder(const std::string& file, const Progress& progress) : file_(file), progress_(progress) {}

  bool null() { return add({}); }
  bool boolean(bool value) { return add({.value = value}); }
  bool number_integer(int64_t value) { return add({.value = value}); }
  bool number_float(double value, const std::string& /*text*/) { return add({.value = value}); }
  bool string(const std::string& value) { return add({.value = value}); }
  bool binary(const nlohmann::json::binary_t& /*value*/) { return null(); }
  bool start_object(size_t /*size*/) { return open({.value = Json::Object{}}); }
  bool start_array(size_t /*size*/) { return open({.value = Json::List{}}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool number_unsigned(uint64_t value) {
    return std::in_range<int64_t>(value) ? number_integer(static_cast<int64_t>(value))
                                         : add({.value = static_cast<double>(value)});
  }

  bool key(const std::string& name) {
    key_ = name;
    key_line_ = progress_.token_line;
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& token, const nlohmann::json::exception& error) {
    user_error(here(), "JSON syntax error: {}", cause_of(error, token));
  }

  Json take_root() { return std::move(document_.children.front()); }

 private:
  Location here() const { return {file_, progress_.token_line}; }

  bool add(Json json) {
    json.line = key_line_ != 0 ? std::exchange(key_line_, 0) : progress_.token_line;
    json.key = std::exchange(key_, {});
    open_.back()->children.push_back(std::move(json));
    return true;
  }

  bool open(Json json) {
    user_check(open_.size() <= kMaxDepth, here(), "lists and objects are nested more than {} deep",
               kMaxDepth);
    add(std::move(json));
    open_.push_back(&open_.back()->children.back());
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  const std::string& file_;
  const Progress& progress_;
  Json document_;
  std::vector<Json*> open_{&document_};
  std::string key_;
  int key_line_ = 0;
};

}  // namespace

Json parse_json(std::string_view text, const std::string& file) {
  // The parser would take a NUL for the end of the text.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) {
    const auto line = static_cast<int>(std::ranges::count(text.substr(0, nul), '\n')) + 1;
    user_error(Location{file, line}, "JSON syntax error: a NUL byte; a description must be UTF-8 text");
  }
  Progress progress;
  TreeBuilder builder(file, progress);
  nlohmann::json::sax_parse(CountingIterator(std::to_address(text.begin()), progress),
                            CountingIterator(std::to_address(text.end()), progress), &builder,
                            nlohmann::json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  return builder.take_root();
}

}  // namespace gradplan::frontend
