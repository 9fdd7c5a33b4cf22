// Instructions that the lanes of a warp run together. The warp has gathered the members before a handler
// runs.

#include "tests/simulator/instructions/lanewise.h"

namespace gradplan::simulator {
namespace {

/// The members that take part with `lane`: those that have not exited.
LaneMask members_of(const Instruction& instruction, Warp& warp, LaneMask lanes, int lane) {
  return lanes &
         static_cast<LaneMask>(warp.registers()[instruction.sources[instruction.source_count - 1]][lane]);
}

enum class Shuffle : uint8_t { up, down, butterfly, index };

/// The lane that `lane` reads, if it lies in its segment.
std::optional<int> shuffle_source(Shuffle mode, int lane, Bits b, Bits c) {
  const auto operand = static_cast<int>(b & 31);
  const auto segment_mask = static_cast<int>(c >> 8 & 31);
  const int first = lane & segment_mask;
  const int limit = first | (static_cast<int>(c & 31) & ~segment_mask);
  if (mode == Shuffle::up) return lane - operand >= limit ? std::optional(lane - operand) : std::nullopt;
  const int source = mode == Shuffle::down        ? lane + operand
                     : mode == Shuffle::butterfly ? lane ^ operand
                                                  : first | (operand & ~segment_mask);
  return source <= limit ? std::optional(source) : std::nullopt;
}

void run_shuffle(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  const auto& sources = instruction.sources;
  for (const int i : {1, 2}) warp.require_defined(instruction, sources[i], lanes, "a shuffle's lane");

  // The result may be the source, so read everything before writing anything.
  RegisterFile::Lanes values{};
  std::array<Cause, kWarpSize> causes{};
  LaneMask in_segment = 0;
  LaneMask undefined = 0;
  for_each_lane(lanes, [&](int lane) {
    const std::optional<int> found = shuffle_source(static_cast<Shuffle>(instruction.form.option), lane,
                                                    registers[sources[1]][lane], registers[sources[2]][lane]);
    if (found) in_segment |= lane_bit(lane);
    const int source = found.value_or(lane);
    const bool takes_part = (members_of(instruction, warp, lanes, lane) & lane_bit(source)) != 0;
    values[lane] = registers[sources[0]][source];
    if (takes_part && registers.is_defined(sources[0], source)) return;
    undefined |= lane_bit(lane);
    causes[lane] = takes_part ? registers.cause(sources[0], source, instruction)
                              : Cause::at(instruction, Cause::absent_lane, source);
  });

  for_each_lane(lanes, [&](int lane) {
    registers[instruction.results[0]][lane] = values[lane];
    if (instruction.result_count == 2) registers[instruction.results[1]][lane] = in_segment >> lane;
  });
  for (int i = 0; i < instruction.result_count; ++i) registers.mark_defined(instruction.results[i], lanes);
  for_each_lane(undefined,
                [&](int lane) { registers.mark_undefined(instruction.results[0], lane, causes[lane]); });
}

/// Gives each lane `Combine(form, values, members)` of the first source.
template <Bits (*Combine)(Form, const RegisterFile::Lanes&, LaneMask)>
void run_combination(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  warp.require_defined(instruction, instruction.sources[0], lanes, "a vote or a warp's reduction");
  const RegisterFile::Lanes values = registers[instruction.sources[0]];
  for_each_lane(lanes, [&](int lane) {
    registers[instruction.results[0]][lane] =
        Combine(instruction.form, values, members_of(instruction, warp, lanes, lane));
  });
  registers.mark_defined(instruction.results[0], lanes);
}

Bits vote(Form form, const RegisterFile::Lanes& values, LaneMask members) {
  LaneMask ballot = 0;
  for_each_lane(members, [&](int lane) { ballot |= static_cast<LaneMask>(values[lane] & 1) << lane; });
  const Bits all = ballot == members ? 1 : 0;
  const Bits any = ballot != 0 ? 1 : 0;
  return std::array<Bits, 4>{all, any, all | (any ^ 1), ballot}[form.option];
}

Bits reduce(Form form, const RegisterFile::Lanes& values, LaneMask members) {
  Bits a = values[std::countr_zero(members)];
  for_each_lane(members & (members - 1), [&](int lane) {
    const Bits b = values[lane];
    const bool less = form.type.less(a, b);
    a = std::array{a + b, less ? a : b, less ? b : a, a & b, a | b, a ^ b}[form.option];
  });
  return a;
}

void begin_collective(Decoding& d, Handler handler) {
  d.take_required({"sync"});
  d.instruction.flow = Flow::collective;
  d.instruction.handler = handler;
  d.form().type = d.take_type();
}

void decode_shfl(Decoding& d) {
  begin_collective(d, run_shuffle);
  d.form().option = d.take_required({"up", "down", "bfly", "idx"});
  d.add_operands(4);
  d.add_second_result();
}

void decode_vote(Decoding& d) {
  begin_collective(d, run_combination<vote>);
  d.form().option = d.take_required({"all", "any", "uni", "ballot"});
  d.add_operands(0);
  d.add_source(d.take_operand(), kPredicate);
  d.add_source(d.take_operand(), kB32);
}

void decode_redux(Decoding& d) {
  if (d.has_float_type()) d.reject("needs an integer type");
  begin_collective(d, run_combination<reduce>);
  d.form().option = d.take_required({"add", "min", "max", "and", "or", "xor"});
  d.add_operands(2);
}

void decode_activemask(Decoding& d) {
  d.take_required({"b32"});
  d.instruction.handler = [](const Instruction& instruction, Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) { warp.registers()[instruction.results[0]][lane] = lanes; });
  };
  d.add_operands(0);
}

}  // namespace

DecoderTable collective_decoders() {
  return {{"shfl", decode_shfl},
          {"vote", decode_vote},
          {"redux", decode_redux},
          {"activemask", decode_activemask}};
}

}  // namespace gradplan::simulator
