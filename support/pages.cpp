#include "support/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "support/error.h"
#include "support/tensor_type.h"
#include "support/units.h"

namespace gradplan {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
/// Below this a block fits the first-level TLB, and a huge page would be mostly waste.
constexpr int64_t kHugePageThreshold = int64_t{256} << 10;

}  // namespace

void Pages::Unmap::operator()(void* start) const { munmap(start, bytes); }

Pages::Pages(int64_t bytes) {
  const bool huge = bytes >= kHugePageThreshold;
  const size_t used = huge ? round_up(bytes, kHugePage) : std::max<int64_t>(bytes, 1);
  // The slack that lets us align the block is never touched, so it costs only addresses.
  size_t mapped = huge ? used + kHugePage : used;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  user_check(start != MAP_FAILED, "out of memory: cannot allocate {}", format_bytes(bytes));
  mapping_ = {start, Unmap{mapped}};
  if (huge) madvise(std::align(kHugePage, used, start, mapped), used, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(start);
}

void Pages::make_executable() {
  if (mprotect(mapping_.get(), mapping_.get_deleter().bytes, PROT_READ | PROT_EXEC) != 0) {
    user_error("this system forbids running generated code: {}", std::generic_category().message(errno));
  }
}

}  // namespace gradplan
