#include "tests/simulator/interpreter/register_file.h"

#include <algorithm>
#include <span>

namespace gradplan::simulator {

RegisterFile::RegisterFile(size_t count) : values_(count), states_(count) {}

void RegisterFile::mark_undefined(RegisterIndex index, int lane, Cause cause) {
  values_[index][lane] = std::bit_cast<Bits>(cause);
  states_[index].defined &= ~lane_bit(lane);
  states_[index].written |= lane_bit(lane);
}

void RegisterFile::mark_all_unset() { std::ranges::fill(states_, State{}); }

Cause RegisterFile::cause(RegisterIndex index, int lane, const Instruction& reader) const {
  if ((states_[index].written & lane_bit(lane)) != 0) return std::bit_cast<Cause>(values_[index][lane]);
  return Cause::at(reader, Cause::unset_register, index);
}

RegisterIndex RegisterFile::undefined_source(const Instruction& instruction, int lane) const {
  const auto sources = std::span(instruction.sources).first(instruction.source_count);
  if (instruction.flow == Flow::select) {
    if (!is_defined(sources[2], lane)) return sources[2];
    const RegisterIndex chosen = sources[(values_[sources[2]][lane] & 1) != 0 ? 0 : 1];
    return is_defined(chosen, lane) ? kNoRegister : chosen;
  }
  const ScalarType type = instruction.form.type;
  const Bits deciding = instruction.flow == Flow::bitwise_or ? low_bits(type.bits) : 0;
  RegisterIndex undefined = kNoRegister;
  for (const RegisterIndex source : sources) {
    if (!is_defined(source, lane)) {
      undefined = source;
    } else if (instruction.flow != Flow::compute && type.zero_extend(values_[source][lane]) == deciding) {
      return kNoRegister;
    }
  }
  return undefined;
}

LaneMask RegisterFile::spread_undefined(const Instruction& instruction, LaneMask lanes) {
  LaneMask sound = 0;
  for_each_lane(lanes, [&](int lane) {
    const RegisterIndex source = undefined_source(instruction, lane);
    if (source == kNoRegister) {
      sound |= lane_bit(lane);
      return;
    }
    const Cause why = cause(source, lane, instruction);
    for (int i = 0; i < instruction.result_count; ++i) mark_undefined(instruction.results[i], lane, why);
  });
  return sound;
}

}  // namespace gradplan::simulator
