// safetensors: the header's length in 64 bits, a JSON header, then the tensors' little-endian bytes.
// A model in several such files has an index: JSON, whose `weight_map` gives each tensor's file.

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>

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
constexpr int64_t kWidestElement = 8;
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

Json parse_object(const std::string& path, const char* part, std::string_view json) {
  user_check(!nests_too_deep(json), "'{}' is damaged: its safetensors {} nests more than {} deep", path, part,
             kMaxDepth);
  Json object = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  user_check(object.is_object(), "'{}' is damaged: its safetensors {} is not valid JSON", path, part);
  return object;
}

RawTensor parse_raw(const Json& description, std::string dtype, const std::string& origin,
                    const SharedBytes& data) {
  const std::vector<int64_t> range = integer_list(description, "data_offsets", origin);
  user_check(range.size() == 2 && range[0] >= 0 && range[0] <= range[1],
             "{} is damaged: 'data_offsets' is not a range", origin);
  user_check(range[1] <= std::ssize(data.view),
             "{} is truncated: it ends at byte {} of the data, which has {}", origin, range[1],
             data.view.size());
  return {std::move(dtype), integer_list(description, "shape", origin),
          data.part(range[0], range[1] - range[0])};
}

void add_tensor(TensorFile& file, const std::string& name, const Json& description, const SharedBytes& data) {
  const std::string origin = fmt::format("tensor '{}' of '{}'", name, file.path);
  const auto field = description.find("dtype");
  user_check(field != description.end() && field->is_string(), "{} is damaged: it has no dtype", origin);
  const auto& dtype = field->get_ref<const std::string&>();
  const auto* known = std::ranges::find(kEncodings, dtype, &NamedEncoding::name);
  if (known == kEncodings.end()) {
    file.raw[name] = parse_raw(description, dtype, fmt::format("{} (dtype {})", origin, dtype), data);
    file.unreadable[name] = fmt::format("{} has the dtype {}, which cannot be read", origin, dtype);
    return;
  }
  const RawTensor& raw = file.raw[name] = parse_raw(description, dtype, origin, data);
  file.tensors[name] = make_stored_tensor(origin, known->encoding, raw.shape, raw.data);
}

/// The size of an element. It comes from the tensor's own, since the dtype may be one that we do not know.
int64_t alignment_of(const StreamedTensor& tensor) {
  int64_t width = tensor.bytes;
  for (const int64_t size : tensor.shape) width /= std::max<int64_t>(size, 1);
  return std::gcd(std::max<int64_t>(width, 1), kWidestElement);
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
  const Json header = parse_object(path, "header", text.substr(kLengthBytes, length));

  const SharedBytes data = contents.part(kLengthBytes + length, text.size() - kLengthBytes - length);
  TensorFile file{path};
  for (const auto& [name, description] : header.items()) {
    if (name != kMetadataKey) {
      add_tensor(file, name, description, data);
      continue;
    }
    for (const auto& [key, value] : description.items()) {
      user_check(value.is_string(), "'{}' is damaged: its metadata '{}' is not a string", path, key);
      file.metadata[key] = value.get<std::string>();
    }
  }
  return file;
}

bool is_shard_index(std::string_view contents) {
  return !is_safetensors(contents) && contents.find('{') != std::string_view::npos &&
         contents.find('{') == contents.find_first_not_of(" \t\r\n\xef\xbb\xbf");
}

ShardIndex parse_shard_index(const std::string& path, const SharedBytes& contents) {
  user_check(contents.view.size() <= kMaxHeaderBytes, "'{}' is too long for a safetensors index", path);
  const Json json = parse_object(path, "index", contents.text());
  const auto map = json.find("weight_map");
  user_check(map != json.end() && map->is_object() && !map->empty(),
             "'{}' is JSON, but not a safetensors index: it has no 'weight_map' that lists tensors", path);
  ShardIndex index;
  for (const auto& [tensor, value] : map->items()) {
    const std::string name = value.is_string() ? value.get<std::string>() : "";
    const std::filesystem::path shard = std::filesystem::path(name).lexically_normal();
    user_check(!name.empty() && name.find('\0') == std::string::npos && shard.is_relative() &&
                   *shard.begin() != "..",
               "'{}' is damaged: the place of '{}' is not a file in its folder", path, tensor);
    index[shard].push_back(tensor);
  }
  return index;
}

StreamedTensor::StreamedTensor(const TensorType& type, Producer produce)
    : dtype(std::ranges::find(kEncodings, encoding_of(type.dtype), &NamedEncoding::encoding)->name),
      shape(type.shape),
      bytes(type.bytes()),
      produce(std::move(produce)) {}

StreamedTensor::StreamedTensor(const RawTensor& raw)
    : dtype(raw.dtype),
      shape(raw.shape),
      bytes(std::ssize(raw.data.view)),
      produce([data = raw.data](const ByteSink& sink) {
        data.stream([&](size_t, std::span<const std::byte> chunk) { sink(chunk); });
      }) {}

void stream_safetensors(const std::string& path, const std::map<std::string, StreamedTensor>& tensors,
                        const Metadata& metadata) {
  Json header = Json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  std::vector<const StreamedTensor*> order;
  int64_t offset = 0;
  // The format allows no padding, so wide elements go first to keep every tensor aligned.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (alignment_of(tensor) != width) continue;
      user_check(name != kMetadataKey, "safetensors cannot hold a tensor called '{}'", name);
      header[name] = {{"dtype", tensor.dtype},
                      {"shape", tensor.shape},
                      {"data_offsets", {offset, offset + tensor.bytes}}};
      order.push_back(&tensor);
      offset += tensor.bytes;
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
    streamed.try_emplace(name, tensor.type, [&data = tensor.data](const ByteSink& sink) { sink(data); });
  stream_safetensors(path, streamed, metadata);
}

}  // namespace gradplan::io
