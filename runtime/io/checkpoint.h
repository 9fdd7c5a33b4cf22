#pragma once

#include <string>
#include <vector>

#include "runtime/io/tensor_file.h"

namespace gradplan::io {

/// A model's weights, however many files they lie in.
struct Checkpoint : TensorFile {
  std::vector<std::string> shards;  ///< If there are any, `path` is their index.
};

/// Opens a safetensors file, an index of shards, or the one of these that a model's folder holds. Throws
/// UserError.
Checkpoint read_checkpoint(const std::string& path);

}  // namespace gradplan::io
