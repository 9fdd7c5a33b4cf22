#include "frontend/python/native/identity.h"

#include <link.h>
#include <llvm-c/Core.h>

#include <algorithm>
#include <span>

#include "support/error.h"
#include "support/tensor_type.h"

namespace gradplan::python {
namespace {

using Bytes = std::span<const unsigned char>;

/// Empty if the notes hold none.
Bytes build_id_in(Bytes notes) {
  constexpr int64_t kNoteAlignment = 4;
  while (notes.size() >= sizeof(Elf64_Nhdr)) {
    const auto& header = *reinterpret_cast<const Elf64_Nhdr*>(notes.data());
    const size_t start = sizeof header + round_up(header.n_namesz, kNoteAlignment);
    const size_t end = start + round_up(header.n_descsz, kNoteAlignment);
    if (end > notes.size()) break;
    if (header.n_type == NT_GNU_BUILD_ID) return notes.subspan(start, header.n_descsz);
    notes = notes.subspan(end);
  }
  return {};
}

struct Search {
  uintptr_t address;
  Bytes build_id;
};

int visit(dl_phdr_info* object, size_t, void* data) {
  Search& search = *static_cast<Search*>(data);
  const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
  const auto holds_address = [&](const Elf64_Phdr& segment) {
    return segment.p_type == PT_LOAD &&
           search.address - (object->dlpi_addr + segment.p_vaddr) < segment.p_memsz;
  };
  if (std::ranges::none_of(segments, holds_address)) return 0;
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_type != PT_NOTE || !search.build_id.empty()) continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers.
    const auto* notes = reinterpret_cast<const unsigned char*>(object->dlpi_addr + segment.p_vaddr);
    search.build_id = build_id_in({notes, segment.p_memsz});
  }
  return 1;
}

/// Of the loaded object that holds the function, in hexadecimal.
std::string build_id_of(auto* function) {
  Search search{reinterpret_cast<uintptr_t>(function)};
  dl_iterate_phdr(visit, &search);
  std::string text;
  for (const unsigned char byte : search.build_id) text += fmt::format("{:02x}", byte);
  return text;
}

}  // namespace

std::string build_identity() {
  const std::string own = build_id_of(&build_identity);
  internal_check(!own.empty(), "the library was linked without a build id");
  // Not every LLVM has a build id, so its version stands beside it.
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  LLVMGetVersion(&major, &minor, &patch);
  return fmt::format("{}-{}.{}.{}-{}", own, major, minor, patch, build_id_of(&LLVMGetVersion));
}

}  // namespace gradplan::python
