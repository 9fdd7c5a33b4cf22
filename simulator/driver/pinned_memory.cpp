#include "simulator/driver/pinned_memory.h"

#include <algorithm>
#include <bit>

#include "simulator/driver/errors.h"
#include "simulator/memory/region.h"

namespace gradplan::simulator {
namespace {

constexpr size_t kAlignment = 256;

uintptr_t address_of(const std::byte* pointer) { return std::bit_cast<uintptr_t>(pointer); }

}  // namespace

void* PinnedMemory::allocate(size_t bytes) {
  std::vector<std::byte> storage(bytes + kAlignment, kPoison);
  std::byte* start = storage.data() + (kAlignment - address_of(storage.data()) % kAlignment);
  allocations_.emplace(start, std::move(storage));
  return start;
}

void PinnedMemory::free(void* pointer) {
  require(allocations_.erase(static_cast<const std::byte*>(pointer)) == 1,
          "{} is not the start of a live pinned allocation", pointer);
}

const std::byte* PinnedMemory::start_of(const std::byte* byte) const {
  auto found = allocations_.upper_bound(byte);
  if (found == allocations_.begin()) return nullptr;
  --found;
  return address_of(byte) - address_of(found->first) < found->second.size() - kAlignment ? found->first
                                                                                         : nullptr;
}

bool PinnedMemory::is_pinned(std::span<const std::byte> range) const {
  const std::byte* start = start_of(range.data());
  if (start == nullptr) return false;
  const size_t offset = address_of(range.data()) - address_of(start);
  const size_t size = allocations_.at(start).size() - kAlignment;
  if (range.size() > size - offset) {
    fault(FaultKind::out_of_bounds, "{} bytes at offset {} of a pinned allocation of {} bytes", range.size(),
          offset, size);
  }
  return true;
}

PinnedMemory::LoanId PinnedMemory::lend(std::span<const std::byte> range) {
  return loans_.insert(loans_.end(), {range, {range.begin(), range.end()}});
}

void PinnedMemory::end_loan(LoanId loan) {
  const bool unchanged = std::ranges::equal(loan->bytes, loan->expected);
  const void* start = loan->bytes.data();
  loans_.erase(loan);
  if (!unchanged) {
    fault(FaultKind::race, "the host changed pinned memory at {} without waiting for the copy that uses it",
          start);
  }
}

void PinnedMemory::note_device_write(std::span<const std::byte> range) {
  const uintptr_t start = address_of(range.data());
  for (Loan& loan : loans_) {
    const uintptr_t loan_start = address_of(loan.bytes.data());
    const uintptr_t first = std::max(start, loan_start);
    const uintptr_t end = std::min(start + range.size(), loan_start + loan.bytes.size());
    if (first < end) std::copy_n(&range[first - start], end - first, &loan.expected[first - loan_start]);
  }
}

}  // namespace gradplan::simulator
