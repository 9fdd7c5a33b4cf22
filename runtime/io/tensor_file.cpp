#include "runtime/io/tensor_file.h"

#include <algorithm>
#include <utility>

#include "runtime/io/formats.h"
#include "support/error.h"
#include "support/suggest.h"
#include "support/units.h"

namespace gradplan::io {
namespace {

constexpr size_t kMaxRank = 64;

}  // namespace

std::string_view advice_for(std::string_view contents) {
  if (is_npz(contents))
    return "; it is a zip archive, as torch.save writes: use safetensors.torch.save_model";
  if (contents.starts_with('\x80')) return "; it looks like a pickle: use numpy.save or safetensors";
  if (contents.starts_with("version https://git-lfs")) return "; it is a Git LFS pointer: run git lfs pull";
  return "";
}

StoredTensor make_stored_tensor(std::string origin, const Encoding& encoding, Shape shape, SharedBytes data) {
  user_check(shape.size() <= kMaxRank, "{} has {} axes; the most is {}", origin, shape.size(), kMaxRank);
  Shape nonempty = shape;
  std::ranges::replace(nonempty, 0, 1);
  user_check(is_valid_shape(nonempty), "{} is damaged: its shape is {}", origin, to_string(shape));
  const int64_t needed = element_count(shape) * encoding.bytes;
  user_check(std::ssize(data.view) == needed, "{} is {}: {}{} takes {} bytes, but it has {}", origin,
             std::ssize(data.view) < needed ? "truncated" : "longer than its header says",
             encoding_name(encoding), to_string(shape), needed, data.view.size());
  return {std::move(origin), encoding, std::move(shape), std::move(data)};
}

void StoredTensor::read(int64_t first, int64_t count, DType dtype, std::byte* to) const {
  internal_check(first >= 0 && (first + count) * encoding.bytes <= std::ssize(data.view), "read past {}",
                 origin);
  const std::byte* from = data.view.data() + first * encoding.bytes;
  if (const auto failed = convert(from, encoding, count, to, dtype)) {
    user_error("{} holds {}{}, which {} cannot represent", origin,
               element_text(from + *failed * encoding.bytes, encoding),
               shape.empty() ? "" : " at " + to_string(unravel(first + *failed, shape)), to_string(dtype));
  }
}

HostTensor StoredTensor::read(DType dtype) const {
  HostTensor tensor = HostTensor::zeros({dtype, shape});
  read(0, element_count(shape), dtype, tensor.data.data());
  return tensor;
}

void StoredTensor::check_converts(DType dtype) const {
  if (always_converts(encoding, dtype)) return;
  constexpr int64_t kChunk = 4096;
  const int64_t total = element_count(shape);
  std::vector<std::byte> discarded(std::min(kChunk, total) * byte_size(dtype));
  for (int64_t first = 0; first < total; first += kChunk) {
    read(first, std::min(kChunk, total - first), dtype, discarded.data());
  }
}

std::vector<std::string> TensorFile::names() const {
  std::vector<std::string> result;
  result.reserve(tensors.size() + unreadable.size());
  for (const auto& [name, tensor] : tensors) result.push_back(name);
  for (const auto& [name, error] : unreadable) result.push_back(name);
  return result;
}

const StoredTensor& TensorFile::at(const std::string& name) const {
  if (const auto found = tensors.find(name); found != tensors.end()) return found->second;
  if (const auto found = unreadable.find(name); found != unreadable.end()) throw UserError(found->second);
  user_error("'{}' holds {}, and none is called '{}'{}", path, counted(std::ssize(names()), "tensor"), name,
             did_you_mean(name, names()));
}

const StoredTensor& TensorFile::select(const std::string& name) const {
  const std::vector<std::string> all = names();
  return at(all.size() == 1 ? all[0] : name);
}

TensorFile read_tensor_file(const std::string& path) { return parse_tensor_file(path, map_file(path)); }

TensorFile parse_tensor_file(const std::string& path, SharedBytes contents) {
  if (is_gzip(contents.text()) && !is_safetensors(contents.text())) {
    contents = decompress_gzip(path, contents);
  }
  const std::string_view text = contents.text();
  user_check(!text.empty(), "'{}' is empty", path);
  if (is_npy(text)) return {path, {{"", parse_npy("'" + path + "'", contents)}}};
  if (is_safetensors(text)) return parse_safetensors(path, contents);
  if (is_npz(text)) return parse_npz(path, contents);
  if (is_idx(text)) return {path, {{"", parse_idx(path, contents)}}};
  user_error("'{}' is not a .npy, safetensors or IDX file, or an .npz archive{}", path, advice_for(text));
}

}  // namespace gradplan::io
