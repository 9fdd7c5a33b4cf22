#pragma once

#include <string>
#include <string_view>

#include "runtime/io/tensor_file.h"

/// The parsers behind read_tensor_file(). Each throws UserError on a damaged file.
namespace gradplan::io {

/// Tells the format from the contents.
TensorFile parse_tensor_file(const std::string& path, SharedBytes contents);

/// "; ..." with what to do about a file that people often have but that cannot be used, or nothing.
std::string_view advice_for(std::string_view contents);

bool is_gzip(std::string_view contents);
SharedBytes decompress_gzip(const std::string& path, const SharedBytes& contents,
                            size_t max_bytes = max_held_bytes());

bool is_npy(std::string_view contents);
/// `origin` is as in StoredTensor.
StoredTensor parse_npy(const std::string& origin, const SharedBytes& contents);

bool is_npz(std::string_view contents);
/// `max_bytes` bounds all the arrays that have to be unpacked.
TensorFile parse_npz(const std::string& path, const SharedBytes& contents,
                     size_t max_bytes = max_held_bytes());

bool is_idx(std::string_view contents);
StoredTensor parse_idx(const std::string& path, const SharedBytes& contents);

bool is_safetensors(std::string_view contents);
TensorFile parse_safetensors(const std::string& path, const SharedBytes& contents);

/// The names of the tensors in each shard, by the shard's path from the index's folder.
using ShardIndex = std::map<std::string, std::vector<std::string>>;
bool is_shard_index(std::string_view contents);
ShardIndex parse_shard_index(const std::string& path, const SharedBytes& contents);

/// Checks that `data` holds exactly the elements that the shape calls for.
StoredTensor make_stored_tensor(std::string origin, const Encoding& encoding, Shape shape, SharedBytes data);

}  // namespace gradplan::io
