#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <span>
#include <vector>

namespace gradplan::simulator {

/// Pinned host memory, and the queued copies that have borrowed it.
class PinnedMemory {
 public:
  /// Bytes that the host must leave alone until a copy has run.
  struct Loan {
    std::span<const std::byte> bytes;
    std::vector<std::byte> expected;
  };
  using LoanId = std::list<Loan>::iterator;

  void* allocate(size_t bytes);
  void free(void* pointer);

  /// Of the allocation that holds the byte, or null.
  const std::byte* start_of(const std::byte* byte) const;
  /// Throws a Fault if the range starts in a pinned allocation but runs past its end.
  bool is_pinned(std::span<const std::byte> range) const;

  LoanId lend(std::span<const std::byte> range);
  /// Throws a Fault if the host has changed the bytes.
  void end_loan(LoanId loan);
  /// Tells the other loans that a copy, not the host, has changed these bytes.
  void note_device_write(std::span<const std::byte> range);

 private:
  std::map<const std::byte*, std::vector<std::byte>> allocations_;
  std::list<Loan> loans_;
};

}  // namespace gradplan::simulator
