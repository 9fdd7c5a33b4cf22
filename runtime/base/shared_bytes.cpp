#include "runtime/base/shared_bytes.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace gradplan {

SharedBytes SharedBytes::from(std::vector<std::byte> bytes) {
  const auto owner = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
  return {*owner, owner};
}

void SharedBytes::stream(const std::function<void(size_t, std::span<const std::byte>)>& visit) const {
  constexpr size_t kChunkBytes = size_t{4} << 20;
  for (size_t offset = 0; offset < view.size(); offset += kChunkBytes) {
    const auto chunk = view.subspan(offset, std::min(kChunkBytes, view.size() - offset));
    visit(offset, chunk);
    if (!is_mapped) continue;
    const size_t into_page = reinterpret_cast<uintptr_t>(chunk.data()) % getpagesize();
    madvise(const_cast<std::byte*>(chunk.data() - into_page), into_page + chunk.size(), MADV_DONTNEED);
  }
}

}  // namespace gradplan
