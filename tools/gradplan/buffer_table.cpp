#include "tools/gradplan/buffer_table.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "support/error.h"
#include "support/parse_number.h"
#include "support/suggest.h"

namespace gradplan::commands {
namespace {

using Row = std::vector<std::string>;

constexpr std::string_view kBlanks = " \t";
constexpr std::string_view kHeader = "id,lower,upper,size";

/// Splits CSV text into rows. Fields may be quoted, and the blanks around them do not count.
class RowReader {
 public:
  RowReader(std::string_view text, const std::string& path) : rest_(text), place_{path} {
    user_check(text.find('\0') == std::string_view::npos, place_, "this is not UTF-8 text; save it as that");
    if (rest_.starts_with("\xef\xbb\xbf")) rest_.remove_prefix(3);
    // No column's name holds any of these, so the first is the separator.
    if (const size_t first = rest_.find_first_of(",;\t"); first != std::string_view::npos)
      separator_ = rest_[first];
  }

  /// The next row that is not blank, less any empty fields at its end. Empty when there is none.
  Row next() {
    Row row;
    while (row.empty() && !rest_.empty()) {
      place_.line = line_++;
      do {
        row.push_back(field());
      } while (take(separator_));
      take('\r');
      take('\n');
      while (!row.empty() && row.back().empty()) row.pop_back();
    }
    return row;
  }

  /// Where that row starts.
  const Location& place() const { return place_; }

 private:
  bool take(char letter) {
    if (!rest_.starts_with(letter)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  std::string_view take_until(std::string_view letters) {
    const std::string_view taken = rest_.substr(0, rest_.find_first_of(letters));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view bare_field() {
    std::string_view text = take_until(std::string{separator_, '\r', '\n'});
    text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
    return text.substr(0, text.find_last_not_of(kBlanks) + 1);
  }

  std::string field() {
    while (take(' ')) {
    }
    if (!take('"')) return std::string(bare_field());
    std::string text;
    while (true) {
      text += take_until("\"");
      user_check(take('"'), place_, "a quote is not closed");
      if (!take('"')) break;
      text += '"';
    }
    line_ += std::ranges::count(text, '\n');
    user_check(bare_field().empty(), place_, "there is text after a closing quote");
    return text;
  }

  std::string_view rest_;
  Location place_;
  int line_ = 1;
  char separator_ = ',';
};

/// Each column's position. An `offset` column is let through, so that a result can be packed again.
std::map<std::string, size_t> read_header(RowReader& reader) {
  const Row required{"id", "lower", "upper", "size"};
  std::map<std::string, size_t> columns;
  for (std::string name : reader.next()) {
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
    user_check(name == "offset" || std::ranges::count(required, name) > 0, reader.place(),
               "'{}' is not a column; the first row must be {}{}", name, kHeader,
               did_you_mean(name, required));
    user_check(columns.emplace(name, columns.size()).second, reader.place(), "the column '{}' appears twice",
               name);
  }
  for (const std::string& name : required)
    user_check(columns.contains(name), reader.place(), "there is no column '{}'; the first row must be {}",
               name, kHeader);
  return columns;
}

std::string as_field(const std::string& text) {
  if (text.find_first_of(",\"\r\n") == std::string::npos && !text.starts_with(' ') && !text.ends_with(' '))
    return text;
  std::string field = "\"";
  for (const char letter : text) field.append(letter == '"' ? 2 : 1, letter);
  return field + '"';
}

}  // namespace

BufferTable read_buffer_table(std::string_view text, const std::string& path) {
  RowReader reader(text, path);
  const std::map<std::string, size_t> columns = read_header(reader);
  BufferTable table;
  for (Row row = reader.next(); !row.empty(); row = reader.next()) {
    user_check(row.size() <= columns.size(), reader.place(),
               "the row has {} fields, but there are {} columns", row.size(), columns.size());
    row.resize(columns.size());
    const auto number = [&](const std::string& name) {
      const std::string& field = row[columns.at(name)];
      user_check(!field.empty(), reader.place(), "{} is missing", name);
      const std::optional<int64_t> value = parse_number<int64_t>(field);
      user_check(value.has_value(), reader.place(),
                 "{} is '{}', not a whole number in plain digits below 2^63", name, field);
      return *value;
    };
    const passes::Lifetime life{number("lower"), number("upper"), number("size")};
    user_check(life.begin <= life.end, reader.place(), "lower is {}, which is after upper, {}", life.begin,
               life.end);
    user_check(life.bytes >= 0, reader.place(), "size is {}, which is negative", life.bytes);
    table.ids.push_back(row[columns.at("id")]);
    table.lifetimes.push_back(life);
  }
  return table;
}

std::string print_buffer_table(const BufferTable& table, const passes::Packing& packing) {
  std::string text = fmt::format("{},offset\n", kHeader);
  for (size_t row = 0; row < table.ids.size(); ++row) {
    const auto [lower, upper, size] = table.lifetimes[row];
    text +=
        fmt::format("{},{},{},{},{}\n", as_field(table.ids[row]), lower, upper, size, packing.offsets[row]);
  }
  return text;
}

}  // namespace gradplan::commands
