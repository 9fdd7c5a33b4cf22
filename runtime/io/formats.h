#pragma once

#include <string>
#include <string_view>

#include "runtime/io/tensor_file.h"

/// The parsers behind read_tensor_file(). Each throws UserError on a damaged file.
namespace gradplan::io {

/// Tells the format from the contents.
TensorFile parse_tensor_file(const std::string& path, SharedBytes contents);

bool is_gzip(std::string_view contents);
SharedBytes decompress_gzip(const std::string& path, const SharedBytes& contents,
                            size_t max_bytes = max_held_bytes());

bool is_npy(std::string_view contents);
StoredTensor parse_npy(const std::string& path, const SharedBytes& contents);

bool is_idx(std::string_view contents);
StoredTensor parse_idx(const std::string& path, const SharedBytes& contents);

bool is_safetensors(std::string_view contents);
TensorFile parse_safetensors(const std::string& path, const SharedBytes& contents);

/// Checks that `data` holds exactly the elements that the shape calls for.
StoredTensor make_stored_tensor(std::string origin, const Encoding& encoding, Shape shape, SharedBytes data);

}  // namespace gradplan::io
