#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace gradplan {

/// Zeroed, page-aligned memory straight from the system. Large blocks ask for huge pages.
class Pages {
 public:
  Pages() = default;
  /// Throws UserError if the system has not that much.
  explicit Pages(int64_t bytes);

  std::byte* data() const { return data_; }

  /// From now on the bytes can be run, and no longer written.
  void make_executable();

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* start) const;
  };

  std::unique_ptr<void, Unmap> mapping_;
  std::byte* data_ = nullptr;
};

}  // namespace gradplan
