#include "driver/release_memory.h"

#include <link.h>
#include <llvm-c/Core.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>

namespace gradplan::driver {
namespace {

/// What is read-only still equals its file, from which the system reads it again.
int drop_if_llvm(dl_phdr_info* library, size_t /*size*/, void* /*data*/) {
  const std::span segments(library->dlpi_phdr, library->dlpi_phnum);
  const uintptr_t offset = reinterpret_cast<uintptr_t>(&LLVMContextCreate) - library->dlpi_addr;
  const auto holds_llvm = [&](const auto& segment) { return offset - segment.p_vaddr < segment.p_memsz; };
  if (std::ranges::none_of(segments, holds_llvm)) return 0;
  const auto page = static_cast<uintptr_t>(getpagesize());
  for (const auto& segment : segments) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) != 0) continue;
    const uintptr_t start = library->dlpi_addr + segment.p_vaddr;
    const uintptr_t first = (start + page - 1) / page * page;
    const uintptr_t end = (start + segment.p_filesz) / page * page;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  }
  return 0;
}

}  // namespace

void release_compiler_memory() {
  malloc_trim(0);
  dl_iterate_phdr(drop_if_llvm, nullptr);
}

}  // namespace gradplan::driver
