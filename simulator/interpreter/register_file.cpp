#include "simulator/interpreter/register_file.h"

#include <algorithm>
#include <utility>

namespace gradplan::simulator {

Pieces RegisterFile::pieces(RegisterIndex index) const {
  Pieces pieces = flaws_[index].pieces;
  for (LaneMask& piece : pieces) piece |= defined_[index];
  return pieces;
}

Cause RegisterFile::cause(RegisterIndex index, int lane) const {
  const Flaw& flaw = flaws_[index];
  return has_lane(flaw.written, lane) ? flaw.cause : Cause{.detail = index};
}

void RegisterFile::mark(RegisterIndex index, LaneMask lanes, Pieces pieces, int bits, const Cause& cause) {
  LaneMask sound = lanes;
  for (int i = 0; i < 4; ++i) {
    if (i * kPieceBits >= bits) pieces[i] = kAllLanes;
    sound &= pieces[i];
  }
  defined_[index] = (defined_[index] & ~lanes) | sound;
  if (sound == lanes) return;

  Flaw& flaw = flaws_[index];
  for (int i = 0; i < 4; ++i) flaw.pieces[i] = (flaw.pieces[i] & ~lanes) | (pieces[i] & lanes);
  flaw.written |= lanes;
  flaw.cause = cause;
  has_flaws_ = true;
}

void RegisterFile::mark_all_unset() {
  std::ranges::fill(defined_, 0);
  if (std::exchange(has_flaws_, false)) std::ranges::fill(flaws_, Flaw{});
}

}  // namespace gradplan::simulator
