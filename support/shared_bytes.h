#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace gradplan {

/// Takes a run of bytes a piece at a time, in order.
using ByteSink = std::function<void(std::span<const std::byte>)>;

/// Read-only bytes that stay valid for as long as any copy of this lives. With no owner they are borrowed.
struct SharedBytes {
  std::span<const std::byte> view;
  std::shared_ptr<const void> owner;
  bool is_mapped = false;  ///< From a file, so the system can fetch them again.

  static SharedBytes from(std::vector<std::byte> bytes);

  std::string_view text() const { return {reinterpret_cast<const char*>(view.data()), view.size()}; }
  SharedBytes part(size_t offset, size_t size) const {
    return {view.subspan(offset, size), owner, is_mapped};
  }

  /// Lets mapped bytes leave this process's memory until they are next read.
  void evict() const;
  /// Visits the bytes in order, a chunk at a time, and evicts each.
  void stream(const std::function<void(size_t offset, std::span<const std::byte> chunk)>& visit) const;

  /// Compares the contents.
  bool operator==(const SharedBytes& other) const { return text() == other.text(); }
};

}  // namespace gradplan
