// safetensors: the header's length in 64 bits, a JSON header, then the tensors' little-endian bytes.

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <nlohmann/json.hpp>

#include "runtime/io/formats.h"
#include "support/error.h"

namespace gradplan::io {
namespace {

using Json = nlohmann::json;
using enum Encoding::Kind;

constexpr size_t kLengthBytes = sizeof(uint64_t);
/// The format's own limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr int64_t kMaxDepth = 64;
constexpr std::string_view kMetadataKey = "__metadata__";

struct NamedEncoding {
  std::string_view name;
  Encoding encoding;
};

constexpr std::array<NamedEncoding, 13> kEncodings{{
    {"BOOL", {boolean, 1}},
    {"U8", {unsigned_integer, 1}},
    {"U16", {unsigned_integer, 2}},
    {"U32", {unsigned_integer, 4}},
    {"U64", {unsigned_integer, 8}},
    {"I8", {signed_integer, 1}},
    {"I16", {signed_integer, 2}},
    {"I32", {signed_integer, 4}},
    {"I64", {signed_integer, 8}},
    {"BF16", {bfloat, 2}},
    {"F16", {ieee_float, 2}},
    {"F32", {ieee_float, 4}},
    {"F64", {ieee_float, 8}},
}};

uint64_t header_length(std::string_view contents) {
  uint64_t length = 0;
  std::memcpy(&length, contents.data(), kLengthBytes);
  return length;
}

/// A header of nothing but brackets would take the parser 50 times its size in memory.
bool nests_too_deep(std::string_view json) {
  int64_t depth = 0;
  bool is_in_string = false;
  for (size_t i = 0; i < json.size() && depth <= kMaxDepth; ++i) {
    if (json[i] == '\\') {
      ++i;
    } else if (json[i] == '"') {
      is_in_string = !is_in_string;
    } else if (!is_in_string) {
      depth += json[i] == '[' || json[i] == '{' ? 1 : (json[i] == ']' || json[i] == '}' ? -1 : 0);
    }
  }
  return depth > kMaxDepth;
}

std::vector<int64_t> integer_list(const Json& description, const char* key, const std::string& origin) {
  const auto list = description.find(key);
  user_check(list != description.end() && list->is_array() &&
                 std::all_of(list->begin(), list->end(), std::mem_fn(&Json::is_number_unsigned)),
             "{} is damaged: '{}' is not a list of sizes", origin, key);
  return list->get<std::vector<int64_t>>();
}

StoredTensor parse_tensor(const Json& description, const std::string& origin, const SharedBytes& data) {
  const auto dtype = description.find("dtype");
  user_check(dtype != description.end() && dtype->is_string(), "{} is damaged: it has no dtype", origin);
  const auto& name = dtype->get_ref<const std::string&>();
  const auto* known = std::ranges::find(kEncodings, name, &NamedEncoding::name);
  user_check(known != kEncodings.end(), "{} has the dtype {}, which cannot be read", origin, name);

  const std::vector<int64_t> range = integer_list(description, "data_offsets", origin);
  user_check(range.size() == 2 && range[0] >= 0 && range[0] <= range[1],
             "{} is damaged: 'data_offsets' is not a range", origin);
  user_check(range[1] <= std::ssize(data.view),
             "{} is truncated: it ends at byte {} of the data, which has {}", origin, range[1],
             data.view.size());
  return make_stored_tensor(origin, known->encoding, integer_list(description, "shape", origin),
                            data.part(range[0], range[1] - range[0]));
}

}  // namespace

// The format has no magic number. Other formats' first bytes read as a length beyond the limit.
bool is_safetensors(std::string_view contents) {
  return contents.size() > kLengthBytes && contents[kLengthBytes] == '{' &&
         header_length(contents) <= kMaxHeaderBytes;
}

TensorFile parse_safetensors(const std::string& path, const SharedBytes& contents) {
  const std::string_view text = contents.text();
  const uint64_t length = header_length(text);
  user_check(length <= text.size() - kLengthBytes, "'{}' is truncated: its safetensors header ends early",
             path);
  const std::string_view json = text.substr(kLengthBytes, length);
  user_check(!nests_too_deep(json), "'{}' is damaged: its safetensors header nests more than {} deep", path,
             kMaxDepth);
  const Json header = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  user_check(header.is_object(), "'{}' is damaged: its safetensors header is not valid JSON", path);

  const SharedBytes data = contents.part(kLengthBytes + length, text.size() - kLengthBytes - length);
  TensorFile file{path};
  for (const auto& [name, description] : header.items()) {
    if (name != kMetadataKey) {
      file.tensors[name] = parse_tensor(description, fmt::format("tensor '{}' of '{}'", name, path), data);
      continue;
    }
    for (const auto& [key, value] : description.items()) {
      user_check(value.is_string(), "'{}' is damaged: its metadata '{}' is not a string", path, key);
      file.metadata[key] = value.get<std::string>();
    }
  }
  return file;
}

void stream_safetensors(const std::string& path, const std::map<std::string, StreamedTensor>& tensors,
                        const Metadata& metadata) {
  Json header = Json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  std::vector<const StreamedTensor*> order;
  int64_t offset = 0;
  // The format allows no padding, so wide elements go first to keep every tensor aligned.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      const Encoding encoding = encoding_of(tensor.type.dtype);
      if (encoding.bytes != width) continue;
      user_check(name != kMetadataKey, "safetensors cannot hold a tensor called '{}'", name);
      header[name] = {{"dtype", std::ranges::find(kEncodings, encoding, &NamedEncoding::encoding)->name},
                      {"shape", tensor.type.shape},
                      {"data_offsets", {offset, offset + tensor.type.bytes()}}};
      order.push_back(&tensor);
      offset += tensor.type.bytes();
    }
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const uint64_t length = text.size();
  write_file_atomically(path, [&](const ByteSink& sink) {
    sink(std::as_bytes(std::span(&length, 1)));
    sink(std::as_bytes(std::span(text)));
    for (const StreamedTensor* tensor : order) tensor->produce(sink);
  });
}

void write_safetensors(const std::string& path, const std::map<std::string, HostTensor>& tensors,
                       const Metadata& metadata) {
  std::map<std::string, StreamedTensor> streamed;
  for (const auto& [name, tensor] : tensors)
    streamed[name] = {tensor.type, [&data = tensor.data](const ByteSink& sink) { sink(data); }};
  stream_safetensors(path, streamed, metadata);
}

}  // namespace gradplan::io
