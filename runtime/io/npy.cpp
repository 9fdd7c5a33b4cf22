// .npy: a magic string, a version, the header's length, a Python dictionary literal, then the elements.

#include <algorithm>
#include <charconv>
#include <cstring>
#include <optional>

#include "runtime/io/formats.h"
#include "support/error.h"
#include "support/strides.h"

namespace gradplan::io {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int kNewestVersion = 3;

struct Header {
  Encoding encoding;
  bool fortran_order = false;
  Shape shape;
};

class HeaderParser {
 public:
  HeaderParser(std::string_view origin, std::string_view text) : origin_(origin), rest_(text) {}

  Header parse() {
    std::optional<Encoding> encoding;
    std::optional<bool> fortran_order;
    std::optional<Shape> shape;
    expect("{");
    while (!accept("}")) {
      const std::string_view key = quoted();
      expect(":");
      if (key == "descr") {
        encoding = descriptor();
      } else if (key == "fortran_order") {
        fortran_order = accept("True");
        if (!*fortran_order) expect("False");
      } else if (key == "shape") {
        shape = tuple();
      } else {
        fail("'descr', 'fortran_order' or 'shape'");
      }
      accept(",");
    }
    if (!encoding || !fortran_order || !shape) fail("'descr', 'fortran_order' and 'shape'");
    return {*encoding, *fortran_order, *shape};
  }

 private:
  [[noreturn]] void fail(std::string_view expected) const {
    user_error("{} has a damaged .npy header: expected {}", origin_, expected);
  }

  void skip_space() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail(fmt::format("'{}'", token));
  }

  std::string_view quoted() {
    const char quote = accept("\"") ? '"' : '\'';
    if (quote == '\'' && !accept("'")) fail("a string");
    const size_t length = rest_.find(quote);
    if (length == std::string_view::npos) fail("the end of a string");
    const std::string_view text = rest_.substr(0, length);
    rest_.remove_prefix(length + 1);
    return text;
  }

  Shape tuple() {
    Shape shape;
    expect("(");
    while (!accept(")")) {
      const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), shape.emplace_back());
      if (error != std::errc()) fail("a size");
      rest_.remove_prefix(end - rest_.begin());
      accept("L");  // Python 2 wrote long integers so.
      accept(",");
    }
    return shape;
  }

  Encoding descriptor() {
    using enum Encoding::Kind;
    user_check(!accept("["), "{} holds a structured array; save each field as an array of its own", origin_);
    const std::string_view text = quoted();
    const std::string_view code = text.substr(text.find_first_of("<>|=") == 0 ? 1 : 0);
    if (code == "b1" || code == "?") return {boolean, 1};
    if (code.size() == 2 && std::string_view("1248").find(code[1]) != std::string_view::npos) {
      const int64_t bytes = code[1] - '0';
      const bool big_endian = text.starts_with('>') && bytes > 1;
      if (code[0] == 'u') return {unsigned_integer, bytes, big_endian};
      if (code[0] == 'i') return {signed_integer, bytes, big_endian};
      if (code[0] == 'f' && bytes > 1) return {ieee_float, bytes, big_endian};
    }
    user_error("{} has NumPy's dtype '{}'; only booleans, integers and floats of up to 64 bits can be read",
               origin_, text);
  }

  std::string_view origin_;
  std::string_view rest_;
};

SharedBytes from_fortran_order(const StoredTensor& tensor) {
  std::vector<int64_t> strides = row_major_strides({tensor.shape.rbegin(), tensor.shape.rend()});
  std::ranges::reverse(strides);
  std::vector<std::byte> result(tensor.data.view.size());
  copy_strided(tensor.shape, tensor.encoding.bytes, tensor.data.view.data(), strides, result.data(),
               row_major_strides(tensor.shape));
  return SharedBytes::from(std::move(result));
}

}  // namespace

bool is_npy(std::string_view contents) { return contents.starts_with(kMagic); }

StoredTensor parse_npy(const std::string& origin, const SharedBytes& contents) {
  std::string_view rest = contents.text().substr(kMagic.size());
  const auto take = [&](size_t count) {
    user_check(rest.size() >= count, "{} is truncated: its .npy header ends early", origin);
    const std::string_view taken = rest.substr(0, count);
    rest.remove_prefix(count);
    return taken;
  };
  const int version = static_cast<uint8_t>(take(2)[0]);
  user_check(version >= 1 && version <= kNewestVersion,
             "{} has .npy version {}; versions 1 to {} can be read", origin, version, kNewestVersion);
  const std::string_view length_field = take(version == 1 ? 2 : 4);
  uint32_t length = 0;
  std::memcpy(&length, length_field.data(), length_field.size());
  const Header header = HeaderParser(origin, take(length)).parse();

  StoredTensor tensor = make_stored_tensor(origin, header.encoding, header.shape,
                                           {contents.view.last(rest.size()), contents.owner});
  if (header.fortran_order && !rest.empty()) tensor.data = from_fortran_order(tensor);
  return tensor;
}

}  // namespace gradplan::io
