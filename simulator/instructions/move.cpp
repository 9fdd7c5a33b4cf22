// Moves, comparisons and selections.

#include "simulator/instructions/comparison.h"
#include "simulator/instructions/float_bits.h"
#include "simulator/instructions/half_float.h"
#include "simulator/instructions/lanewise.h"

namespace gradplan::simulator {
namespace {

void run_pack(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  const unsigned width = instruction.form.type.bits / instruction.source_count;
  for_each_lane(lanes, [&](int lane) {
    Bits packed = 0;
    for (unsigned i = 0; i < instruction.source_count; ++i) {
      packed |= (registers.get(instruction.sources[i], lane) & low_bits(width)) << i * width;
    }
    registers.set(instruction.results[0], lane, packed);
  });
}

void run_unpack(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  const unsigned width = instruction.form.type.bits / instruction.result_count;
  for_each_lane(lanes, [&](int lane) {
    const Bits packed = registers.get(instruction.sources[0], lane);
    for (unsigned i = 0; i < instruction.result_count; ++i)
      registers.set(instruction.results[i], lane, packed >> i * width);
  });
}

void decode_mov(Decoding& d) {
  const auto take_parts = [&] {
    return d.take_vector(std::max<size_t>(d.peek_operand().elements.size(), 1));
  };
  const ScalarType type = d.form().type = d.take_type();
  for (const ptx::Operand& part : take_parts()) d.add_result(part);
  const std::span<const ptx::Operand> parts = take_parts();
  if (parts.size() > 4) d.reject("too many operands");
  for (const ptx::Operand& part : parts)
    d.add_source(part, {type.kind, static_cast<uint8_t>(type.bits / parts.size())});

  if (d.instruction.result_count > 1 && parts.size() > 1) d.reject("moves between vectors are not supported");
  d.instruction.spread = Spread::piecewise;
  if (d.instruction.result_count > 1 || parts.size() > 1) d.moves_bits_of(parts.size());
  d.instruction.handler = d.instruction.result_count > 1 ? run_unpack
                          : parts.size() > 1             ? run_pack
                                                         : lanewise([](Form, Bits a) { return a; });
}

void decode_cvta(Decoding& d) {
  const bool to_space = d.take("to");
  const Space space = d.take_space();
  if (space == Space::generic) d.reject("needs a state space");
  d.take_required({"u64"});
  d.instruction.handler = lanewise([](Form, Bits address, Bits shift) { return address + shift; });
  d.add_operands(1);
  d.add_source(d.builder().literal(to_space ? -generic_base(space) : generic_base(space)));
}

void decode_selp(Decoding& d) {
  d.form().type = d.take_type();
  d.instruction.spread = Spread::selection;
  d.instruction.handler =
      lanewise([](Form, Bits a, Bits b, Bits condition) { return (condition & 1) != 0 ? a : b; });
  d.add_operands(2);
  d.add_source(d.take_operand(), kPredicate);
}

uint32_t take_comparison(Decoding& d) {
  if (const auto is_unsigned = d.take_any({"lo", "ls", "hi", "hs"})) {
    return std::array<uint32_t, 4>{kLess, kLess | kEqual, kGreater, kGreater | kEqual}[*is_unsigned];
  }
  // In this order, a comparison's position is one less than its set.
  return 1 + d.take_required({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu",
                              "neu", "geu"});
}

Handler comparison_handler(Decoding& d) {
  const ScalarType type = d.form().type;
  if (type == kF32) {
    return lanewise([](Form f, Bits a, Bits b) {
      return holds(f.option, read_float<float>(f, a), read_float<float>(f, b));
    });
  }
  if (type == kF64) {
    return lanewise([](Form f, Bits a, Bits b) {
      return holds(f.option, read_float<double>(f, a), read_float<double>(f, b));
    });
  }
  if (type.is_float()) {
    return lanewise([](Form f, Bits a, Bits b) {
      return holds(f.option, decode_half(f.type, a), decode_half(f.type, b));
    });
  }
  if (type.is_signed()) {
    return lanewise(
        [](Form f, Bits a, Bits b) { return holds(f.option, f.type.sign_extend(a), f.type.sign_extend(b)); });
  }
  return lanewise(
      [](Form f, Bits a, Bits b) { return holds(f.option, f.type.zero_extend(a), f.type.zero_extend(b)); });
}

/// Sources: a comparison's outcome t, and c. Results: `t op c`, and `!t op c` if there are two.
void run_combination(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  for_each_lane(lanes, [&](int lane) {
    const Bits outcome = registers.get(instruction.sources[0], lane);
    const Bits c = registers.get(instruction.sources[1], lane);
    for (unsigned i = 0; i < instruction.result_count; ++i) {
      const Bits t = outcome ^ i;
      registers.set(instruction.results[i], lane, std::array{t & c, t | c, t ^ c}[instruction.form.option]);
    }
  });
}

void run_pair_comparison(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  const Form form = instruction.form;
  for_each_lane(lanes, [&](int lane) {
    const Bits a = registers.get(instruction.sources[0], lane);
    const Bits b = registers.get(instruction.sources[1], lane);
    for (int i = 0; i < 2; ++i) {
      registers.set(
          instruction.results[i], lane,
          holds(form.option, decode_half(form.type, a >> 16 * i), decode_half(form.type, b >> 16 * i)));
    }
  });
}

void decode_pair_comparison(Decoding& d, ScalarType half) {
  d.form().type = half;
  d.form().option = take_comparison(d);
  d.instruction.spread = Spread::halves_apart;
  d.instruction.handler = run_pair_comparison;
  d.add_operands(2);
  if (!d.add_second_result()) d.reject("needs two predicates");
}

void decode_setp(Decoding& d) {
  if (const std::optional<ScalarType> half = take_half_pair(d)) {
    decode_pair_comparison(d, *half);
    return;
  }
  const std::optional<uint32_t> combination = d.take_any({"and", "or", "xor"});
  d.form().option = take_comparison(d);
  d.form().flush = d.take("ftz");
  d.form().type = d.take_type();
  d.instruction.handler = comparison_handler(d);
  d.add_operands(2);
  if (!d.add_second_result() && !combination) return;

  Instruction comparison = d.instruction;
  comparison.results[0] = d.builder().temporary();
  comparison.result_count = 1;
  d.builder().emit(comparison);

  d.instruction.handler = run_combination;
  d.instruction.source_count = 0;
  d.form().option = combination.value_or(0);
  d.add_source(comparison.results[0]);
  d.add_source(combination ? d.take_operand() : ptx::Operand{.kind = ptx::Operand::Kind::integer, .value = 1},
               kPredicate);
}

}  // namespace

DecoderTable move_decoders() {
  return {{"mov", decode_mov}, {"cvta", decode_cvta}, {"selp", decode_selp}, {"setp", decode_setp}};
}

}  // namespace gradplan::simulator
