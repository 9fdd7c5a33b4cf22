#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "runtime/io/encoding.h"
#include "runtime/io/host_tensor.h"
#include "support/file.h"

namespace gradplan::io {

/// A row-major tensor as its file holds it. Elements are converted as they are read, by convert()'s rules;
/// one that fails is a UserError that names the file, the index and the value.
struct StoredTensor {
  std::string origin;  ///< For messages: "'x.npy'" or "tensor 'w' of 'x.safetensors'".
  Encoding encoding;
  Shape shape;  ///< Sizes may be zero.
  SharedBytes data;

  /// Writes `count` elements from row-major position `first` on. Allocates nothing.
  void read(int64_t first, int64_t count, DType dtype, std::byte* to) const;
  HostTensor read(DType dtype) const;
  /// Throws now what any later read() would.
  void check_converts(DType dtype) const;
};

/// A tensor of a safetensors file, whether or not its dtype can be read.
struct RawTensor {
  std::string dtype;  ///< As the file spells it: "F8_E4M3".
  Shape shape;
  SharedBytes data;

  bool operator==(const RawTensor&) const = default;
};

using Metadata = std::map<std::string, std::string>;

struct TensorFile {
  std::string path;
  std::map<std::string, StoredTensor> tensors;  ///< The one tensor of a .npy or IDX file is named "".
  Metadata metadata;
  std::map<std::string, std::string>
      unreadable;                        ///< Its other tensors, each with the error that it is to use it.
  std::map<std::string, RawTensor> raw;  ///< Of a safetensors file: both kinds.

  /// Of both kinds.
  std::vector<std::string> names() const;
  /// Throws UserError.
  const StoredTensor& at(const std::string& name) const;
  /// The only tensor, whatever its name, or else the one called `name`. Throws UserError.
  const StoredTensor& select(const std::string& name) const;
};

/// Opens a .npy, .npz, safetensors or IDX file, gzipped or not, whatever it is called. An uncompressed file
/// in row-major order is mapped, so it may be larger than memory. Throws UserError.
TensorFile read_tensor_file(const std::string& path);

/// A tensor that gives its bytes, in row-major order, only when they are wanted.
struct StreamedTensor {
  using Producer = std::function<void(const ByteSink&)>;

  StreamedTensor(const TensorType& type, Producer produce);
  explicit StreamedTensor(const RawTensor& raw);

  std::string dtype;  ///< As safetensors spells it.
  Shape shape;
  int64_t bytes;
  Producer produce;
};

/// Writes atomically. Equal arguments give equal bytes. Throws UserError.
void stream_safetensors(const std::string& path, const std::map<std::string, StreamedTensor>& tensors,
                        const Metadata& metadata);
void write_safetensors(const std::string& path, const std::map<std::string, HostTensor>& tensors,
                       const Metadata& metadata = {});

}  // namespace gradplan::io
