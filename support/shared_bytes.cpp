#include "support/shared_bytes.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace gradplan {

SharedBytes SharedBytes::from(std::vector<std::byte> bytes) {
  const auto owner = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
  return {*owner, owner};
}

void SharedBytes::evict() const {
  if (!is_mapped) return;
  const size_t into_page = reinterpret_cast<uintptr_t>(view.data()) % getpagesize();
  madvise(const_cast<std::byte*>(view.data() - into_page), into_page + view.size(), MADV_DONTNEED);
}

void SharedBytes::stream(const std::function<void(size_t, std::span<const std::byte>)>& visit) const {
  constexpr size_t kChunkBytes = size_t{4} << 20;
  for (size_t offset = 0; offset < view.size(); offset += kChunkBytes) {
    const SharedBytes chunk = part(offset, std::min(kChunkBytes, view.size() - offset));
    visit(offset, chunk.view);
    chunk.evict();
  }
}

}  // namespace gradplan
