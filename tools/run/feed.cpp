#include "tools/run/feed.h"

#include <algorithm>

#include "support/hash.h"
#include "support/strides.h"

namespace gradplan::run {
namespace {

constexpr int64_t kFingerprintBytesPerInput = int64_t{256} << 20;

bool is_cache_line_aligned(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) % plan::alignment(plan::Target::cpu) == 0;
}

}  // namespace

Feed::Feed(const plan::Entry& entry, const Sources& sources, const Batching& batching)
    : entry_(entry), sources_(sources), batching_(batching), pointers_(sources.size()) {
  for (size_t input = 0; input < sources.size(); ++input) {
    int64_t bytes = 0;
    for (const auto& [rows, variant] : batching.variants) {
      const plan::Slot& slot = entry.variants[variant].inputs[input];
      bytes = std::max(bytes, spanned_bytes(slot.type, slot.strides));
    }
    buffers_.emplace_back(bytes);
  }
}

std::span<const void* const> Feed::load(const Batch& batch) {
  for (size_t input = 0; input < sources_.size(); ++input) {
    if (batching_.per_example[input] || loaded_variant_ != batch.variant)
      pointers_[input] = load_input(input, batch);
  }
  loaded_variant_ = batch.variant;
  return pointers_;
}

const std::byte* Feed::load_input(size_t input, const Batch& batch) {
  std::byte* const buffer = buffers_[input].data();
  const plan::Variant& variant = entry_.variants[batch.variant];
  for (size_t i = 0; i < variant.ranges.size(); ++i) {
    if (std::cmp_equal(variant.ranges[i].input, input))
      return reinterpret_cast<const std::byte*>(&variant.sizes[i].value);
  }
  if (!sources_[input]) return buffer;
  const io::StoredTensor& source = *sources_[input];
  const auto& [name, type, strides] = variant.inputs[input];
  const bool per_example = batching_.per_example[input];
  const int64_t row_elements = per_example ? type.elements() / batch.rows : 0;
  const bool dense = is_row_major(type.shape, strides);
  if (!dense) row_major_.resize(type.bytes());
  std::byte* const target = dense ? buffer : row_major_.data();

  if (per_example && batch.shuffled != nullptr) {
    const int64_t row_bytes = row_elements * byte_size(type.dtype);
    for (int64_t example = 0; example < batch.rows; ++example) {
      source.read(batch.shuffled[example] * row_elements, row_elements, type.dtype,
                  target + example * row_bytes);
    }
  } else {
    const int64_t first = batch.first * row_elements;
    const std::byte* stored = source.data.view.data() + first * source.encoding.bytes;
    if (dense && io::is_native(source.encoding, type.dtype) && is_cache_line_aligned(stored)) return stored;
    source.read(first, type.elements(), type.dtype, target);
  }
  if (!dense)
    copy_strided(type.shape, byte_size(type.dtype), target, row_major_strides(type.shape), buffer, strides);
  return buffer;
}

std::string Feed::fingerprint() const {
  uint64_t hash = 0;
  for (size_t input = 0; input < sources_.size(); ++input) {
    if (!batching_.per_example[input]) continue;
    const io::StoredTensor& source = *sources_[input];
    const DType dtype = entry_.variants[0].inputs[input].type.dtype;
    const int64_t row_elements = element_count(source.shape) / batching_.rows;
    std::vector<std::byte> values(row_elements * byte_size(dtype));
    const int64_t stride = ceil_div(std::ssize(values) * batching_.rows, kFingerprintBytesPerInput);
    for (int64_t row = 0; row < batching_.rows; row += stride) {
      source.read(row * row_elements, row_elements, dtype, values.data());
      hash = hash_bytes(values, hash);
    }
  }
  return fmt::format("{}/{}/{:016x}", batching_.rows, batching_.step_rows(), hash);
}

std::string Feed::locate(const Batch& batch, const plan::Status& status) const {
  const plan::Variant& variant = entry_.variants[batch.variant];
  const plan::Check& check = variant.checks[status.check - 1];
  if (check.limit == 0 && !check.shows) return "";
  const Shape& checked = check.shape;
  // The checked tensor is usually an input, perhaps reshaped: look for one with that value in that place.
  for (size_t input = 0; input < sources_.size() && !check.shows; ++input) {
    const TensorType& type = variant.inputs[input].type;
    if (!sources_[input] || type.shape.empty() || type.elements() != element_count(checked)) continue;
    const io::StoredTensor& source = *sources_[input];
    const int64_t row_elements = type.elements() / type.shape[0];
    const int64_t example = status.position / row_elements;
    const int64_t row = batching_.per_example[input] ? batch.file_row(example) : example;
    const int64_t position = row * row_elements + status.position % row_elements;
    const double value =
        io::element_value(&source.data.view[position * source.encoding.bytes], source.encoding);
    if (value == static_cast<double>(status.value)) return fmt::format(" (row {} of {})", row, source.origin);
  }
  if (!batching_.is_data_set() || checked.empty() || checked[0] != batch.rows) return "";
  return fmt::format(" (row {} of the input files)",
                     batch.file_row(io::unravel(status.position, checked)[0]));
}

}  // namespace gradplan::run
