#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/shared_bytes.h"

namespace gradplan::io {

struct ZipMember {
  std::string name;
  uint64_t method = 0;
  bool is_encrypted = false;
  uint64_t checksum = 0;
  uint64_t size = 0;  ///< Once unpacked.
  SharedBytes packed;
};

/// Throws UserError for a damaged archive.
std::vector<ZipMember> list_zip(const std::string& path, const SharedBytes& contents);

/// A stored member stays where it lies. A deflated one is held in memory, and its size is taken from `room`.
/// Throws UserError, which starts with `origin`.
SharedBytes unpack(const ZipMember& member, const std::string& origin, size_t& room);

}  // namespace gradplan::io
