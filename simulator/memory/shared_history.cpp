#include "simulator/memory/shared_history.h"

#include <algorithm>

namespace gradplan::simulator {
namespace {

constexpr size_t kMaxWaitingReads = 16384;

}  // namespace

uint64_t SharedHistory::Coverage::bits_in_word(uint32_t word, uint32_t first, uint32_t last) {
  uint64_t bits = ~uint64_t{0};
  if (word == first / kWordBytes) bits &= ~uint64_t{0} << first % kWordBytes / kPieceBytes;
  if (word == last / kWordBytes) bits &= ~uint64_t{0} >> (63 - last % kWordBytes / kPieceBytes);
  return bits;
}

void SharedHistory::Coverage::add(uint32_t first, uint32_t last) {
  for (uint32_t word = first / kWordBytes; word <= last / kWordBytes; ++word)
    words_[word] |= bits_in_word(word, first, last);
}

bool SharedHistory::Coverage::meets(uint32_t first, uint32_t last) const {
  for (uint32_t word = first / kWordBytes; word <= last / kWordBytes; ++word) {
    if ((words_[word] & bits_in_word(word, first, last)) != 0) return true;
  }
  return false;
}

void SharedHistory::Coverage::clear() { std::ranges::fill(words_, 0); }

std::optional<Conflict> SharedHistory::record(const WarpAccess& access, const Accessor& warp) {
  // An aligned access lies in the piece where it starts.
  PerLane<uint32_t> offsets;
  uint32_t first = ~0U;
  uint32_t last = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto offset = static_cast<uint32_t>(access.offsets[lane]);
    offsets[lane] = offset;
    first = offset < first ? offset : first;
    last = offset > last ? offset : last;
  }

  if (writes(access.kind)) {
    if (read_.meets(first, last)) catch_up();
    written_.add(first, last);
  } else if (!written_.meets(first, last)) {
    if (waiting_.size() == kMaxWaitingReads) catch_up();
    waiting_.push_back({offsets, access.lanes, access.bytes, warp});
    read_.add(first, last);
    return std::nullopt;
  }
  return history_.record(access, warp);
}

void SharedHistory::forget() {
  waiting_.clear();
  read_.clear();
  written_.clear();
}

void SharedHistory::catch_up() {
  if (waiting_.empty()) return;
  for (const Read& read : waiting_) {
    WarpAccess access{.lanes = read.lanes, .bytes = read.bytes, .kind = AccessKind::read};
    std::ranges::copy(read.offsets, access.offsets.begin());
    history_.record(access, read.warp);  // Nothing has written these bytes since the barrier.
  }
  waiting_.clear();
  read_.clear();
}

}  // namespace gradplan::simulator
