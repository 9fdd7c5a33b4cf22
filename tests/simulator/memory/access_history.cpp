#include "tests/simulator/memory/access_history.h"

namespace gradplan::simulator {
namespace {

bool happens_before(Epoch epoch, uint16_t thread, const Accessor& accessor) {
  if (epoch < accessor.horizon) return true;
  if (epoch < accessor.block_start) return false;
  if (epoch < accessor.last_barrier || thread == accessor.thread) return true;
  return epoch < accessor.last_warp_barrier && thread / 32 == accessor.thread / 32 &&
         (accessor.warp_barrier_lanes >> (thread % 32) & 1) != 0;
}

}  // namespace

inline std::optional<Conflict> AccessHistory::find_conflict(const Visit& visit, bool wrote,
                                                            const Accessor& accessor) {
  if (!happens_before(visit.epoch, visit.thread, accessor)) return Conflict{visit.epoch, visit.thread, wrote};
  if (!happens_before(visit.epoch, visit.other_thread, accessor)) {
    return Conflict{visit.epoch, visit.other_thread, wrote};
  }
  return std::nullopt;
}

inline void AccessHistory::join(Visit& visit, const Accessor& accessor) {
  if (!find_conflict(visit, false, accessor)) {
    visit.epoch = accessor.now;
    visit.thread = accessor.thread;
    visit.other_thread = accessor.thread;
  } else if (visit.epoch >= accessor.block_start && visit.thread != accessor.thread) {
    visit.other_thread = accessor.thread;
  }
}

inline std::optional<Conflict> AccessHistory::record(Cell& cell, AccessKind kind, const Accessor& accessor) {
  if (kind == AccessKind::cached_read && cell.write.epoch >= accessor.horizon) {
    return Conflict{cell.write.epoch, cell.write.thread, true};
  }
  if (kind != AccessKind::atomic || cell.write.atomic == 0) {
    if (const auto conflict = find_conflict(cell.write, true, accessor)) return conflict;
  }
  if (kind == AccessKind::read || kind == AccessKind::cached_read) {
    join(cell.read, accessor);
    return std::nullopt;
  }
  if (const auto conflict = find_conflict(cell.read, false, accessor)) return conflict;
  join(cell.write, accessor);
  cell.write.atomic = kind == AccessKind::atomic ? 1 : 0;
  return std::nullopt;
}

std::optional<Conflict> AccessHistory::record(uint64_t offset, uint32_t bytes, AccessKind kind,
                                              const Accessor& accessor) {
  for (uint64_t start = offset; start < offset + bytes; start += 4) {
    Cell& word = words_[start / 4];
    if (word.write.split != 0 && word.write.epoch < accessor.horizon) word = {};
    if (word.write.split == 0) {
      if (bytes >= 4) {
        if (const auto conflict = record(word, kind, accessor)) return conflict;
        continue;
      }
      std::fill_n(&bytes_[start / 4 * 4], 4, word);
      word.write = {.epoch = accessor.now, .split = 1};
    }
    for (uint64_t byte = start; byte < start + std::min(bytes, 4U); ++byte) {
      if (const auto conflict = record(bytes_[byte], kind, accessor)) return conflict;
    }
  }
  return std::nullopt;
}

}  // namespace gradplan::simulator
