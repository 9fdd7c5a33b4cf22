// Instructions that the lanes of a warp run together. The warp has gathered the members before a handler
// runs.

#include "simulator/instructions/lanewise.h"

namespace gradplan::simulator {
namespace {

/// The members that take part with `lane`: those that have not exited.
LaneMask members_of(const Instruction& instruction, Warp& warp, LaneMask lanes, int lane) {
  return lanes & warp.registers().low(instruction.sources[instruction.source_count - 1])[lane];
}

enum class Shuffle : uint8_t { up, down, butterfly, index };

/// The lane that `lane` reads, or -1 if that lies outside its segment.
int shuffle_source(Shuffle mode, int lane, uint32_t b, uint32_t c) {
  const auto operand = static_cast<int>(b & 31);
  const auto segment_mask = static_cast<int>(c >> 8 & 31);
  const int first = lane & segment_mask;
  const int limit = first | (static_cast<int>(c & 31) & ~segment_mask);
  if (mode == Shuffle::up) return lane - operand >= limit ? lane - operand : -1;
  const int source = mode == Shuffle::down        ? lane + operand
                     : mode == Shuffle::butterfly ? lane ^ operand
                                                  : first | (operand & ~segment_mask);
  return source <= limit ? source : -1;
}

void run_shuffle(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  const auto& sources = instruction.sources;
  for (const int i : {1, 2}) warp.require_defined(instruction, sources[i], lanes, "a shuffle's lane");

  const auto mode = static_cast<Shuffle>(instruction.form.option);
  const RegisterFile::Words& b = registers.low(sources[1]);
  const RegisterFile::Words& c = registers.low(sources[2]);
  const RegisterFile::Words& members = registers.low(sources[3]);
  PerLane<int> origins;
  RegisterFile::Words in_segment;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int origin = shuffle_source(mode, lane, b[lane], c[lane]);
    in_segment[lane] = origin >= 0 ? 1 : 0;
    origins[lane] = origin >= 0 ? origin : lane;
  }
  RegisterFile::Words values;
  for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = registers.low(sources[0])[origins[lane]];

  const auto receivers_of = [&](LaneMask senders) {
    return lanes_where([&](int lane) { return (senders & lanes & members[lane]) >> origins[lane] & 1; });
  };
  const RegisterIndex result = instruction.results[0];
  if (const LaneMask spoiled = lanes & ~receivers_of(registers.defined(sources[0]))) {
    const int first = std::countr_zero(spoiled);
    const Cause cause =
        has_lane(receivers_of(kAllLanes), first)
            ? registers.cause(sources[0], origins[first])
            : Cause{Cause::absent_lane, instruction.line, static_cast<uint32_t>(origins[first])};
    const Pieces pieces = registers.pieces(sources[0]);
    registers.mark(result, lanes, {receivers_of(pieces[0]), receivers_of(pieces[1])}, 32, cause);
  } else {
    registers.mark_defined(result, lanes);
  }
  registers.set_low(result, lanes, values);
  if (instruction.result_count == 2) {
    registers.set_low(instruction.results[1], lanes, in_segment);
    registers.mark_defined(instruction.results[1], lanes);
  }
}

/// Gives each lane `Combine(form, values, members)` of the first source.
template <Bits (*Combine)(Form, const RegisterFile::Words&, LaneMask)>
void run_combination(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  warp.require_defined(instruction, instruction.sources[0], lanes, "a vote or a warp's reduction");
  const RegisterFile::Words values = registers.low(instruction.sources[0]);
  for_each_lane(lanes, [&](int lane) {
    registers.set(instruction.results[0], lane,
                  Combine(instruction.form, values, members_of(instruction, warp, lanes, lane)));
  });
  registers.mark_defined(instruction.results[0], lanes);
}

Bits vote(Form form, const RegisterFile::Words& values, LaneMask members) {
  LaneMask ballot = 0;
  for_each_lane(members, [&](int lane) { ballot |= static_cast<LaneMask>(values[lane] & 1) << lane; });
  const Bits all = ballot == members ? 1 : 0;
  const Bits any = ballot != 0 ? 1 : 0;
  return std::array<Bits, 4>{all, any, all | (any ^ 1), ballot}[form.option];
}

Bits reduce(Form form, const RegisterFile::Words& values, LaneMask members) {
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
    for_each_lane(lanes, [&](int lane) { warp.registers().set(instruction.results[0], lane, lanes); });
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
