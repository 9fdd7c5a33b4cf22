#include "simulator/memory/access_history.h"

#include <algorithm>

#include "simulator/memory/fence_order.h"

namespace gradplan::simulator {

/// Records the lanes of one access. Its functions return false at a conflict.
class AccessHistory::Recorder {
 public:
  Recorder(AccessHistory& history, AccessKind kind, const Accessor& warp)
      : history_(history), kind_(kind), accessor_(warp) {}

  std::optional<Conflict> record(const WarpAccess& access) {
    const uint32_t first_thread = accessor_.thread;
    for (LaneMask lanes = access.lanes; lanes != 0; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      accessor_.thread = first_thread + lane;
      if (record<16>(access.offsets[lane], access.bytes)) continue;
      conflict_.lane = lane;
      return conflict_;
    }
    return std::nullopt;
  }

 private:
  template <uint32_t kCellBytes>
  Cell& cell_at(uint64_t offset) {
    return (kCellBytes == 16  ? history_.vectors_
            : kCellBytes == 4 ? history_.words_
                              : history_.bytes_)[offset / kCellBytes];
  }

  template <uint32_t kCellBytes>
  bool record(uint64_t offset, uint32_t bytes) {
    Cell& cell = cell_at<kCellBytes>(offset);
    if constexpr (kCellBytes > 1) {
      constexpr uint32_t kQuarter = kCellBytes / 4;
      if (cell.write.split != 0 && cell.write.epoch < accessor_.horizon) cell = {};
      if (cell.write.split == 0 && bytes < kCellBytes) {
        std::fill_n(&cell_at<kQuarter>(offset / kCellBytes * kCellBytes), 4, cell);
        cell.write = {.epoch = accessor_.now, .split = 1};
      }
      if (cell.write.split != 0) {
        for (uint32_t done = 0; done < bytes; done += kQuarter) {
          if (!record<kQuarter>(offset + done, std::min(bytes - done, kQuarter))) return false;
        }
        return true;
      }
    }
    return record(cell, offset);
  }

  bool record(Cell& cell, uint64_t offset) {
    if (kind_ == AccessKind::cached_read && cell.write.epoch >= accessor_.horizon) {
      conflict_ = {.epoch = cell.write.epoch, .thread = cell.write.thread, .wrote = true};
      return false;
    }
    if (!follows(cell.write) && !may_pass_write(cell.write, offset)) return false;
    if (!writes(kind_)) {
      join(cell.read);
      return true;
    }
    if (!follows(cell.read) && !is_fenced(cell.read, false)) return false;
    if (kind_ == AccessKind::atomic && cell.write.atomic != 0) {
      join(cell.write);
    } else {
      cell.write = own_visit();
    }
    return true;
  }

  Visit own_visit() const {
    const auto thread = static_cast<uint16_t>(accessor_.thread);
    return {accessor_.now, thread, thread, kind_ == AccessKind::atomic, 0};
  }

  bool follows(const Visit& visit) const {
    return accessor_.follows_all(visit.epoch) || (accessor_.follows(visit.epoch, visit.thread) &&
                                                  accessor_.follows(visit.epoch, visit.other_thread));
  }

  void join(Visit& visit) const {
    if (follows(visit)) {
      visit = own_visit();
    } else if (visit.epoch >= accessor_.block_start && visit.thread != accessor_.thread) {
      visit.other_thread = accessor_.thread;
    }
  }

  [[gnu::noinline]] bool may_pass_write(const Visit& write, uint64_t offset) {
    if (write.atomic != 0) {
      if (kind_ == AccessKind::atomic) return true;
      // The last block to arrive may reset the counter.
      const bool by_earlier_block = write.epoch < accessor_.block_start;
      if (by_earlier_block && accessor_.fences->has_observed({&history_, offset / 4}, accessor_)) return true;
    }
    return is_fenced(write, true);
  }

  [[gnu::noinline]] bool is_fenced(const Visit& visit, bool wrote) {
    // NOLINTNEXTLINE(readability-use-anyofallof): the loop also notes the conflict.
    for (const uint32_t thread : {uint32_t{visit.thread}, uint32_t{visit.other_thread}}) {
      if (accessor_.follows(visit.epoch, thread) || accessor_.fences->orders(visit.epoch, thread, accessor_))
        continue;
      conflict_ = {.epoch = visit.epoch, .thread = thread, .wrote = wrote};
      return false;
    }
    return true;
  }

  AccessHistory& history_;
  AccessKind kind_;
  Accessor accessor_;
  Conflict conflict_;
};

[[gnu::flatten]] std::optional<Conflict> AccessHistory::record(const WarpAccess& access,
                                                               const Accessor& warp) {
  return Recorder(*this, access.kind, warp).record(access);
}

}  // namespace gradplan::simulator
