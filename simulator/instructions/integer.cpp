// Integer arithmetic. Where only the low bits matter, 64-bit arithmetic serves every width.

#include <algorithm>
#include <limits>

#include "simulator/instructions/lanewise.h"

namespace gradplan::simulator {
namespace {

using Wide = __uint128_t;

Bits high_product(ScalarType type, Bits a, Bits b) {
  const auto widen = [&](Bits value) {
    return type.is_signed() ? static_cast<Wide>(type.sign_extend(value)) : Wide{type.zero_extend(value)};
  };
  return static_cast<Bits>(widen(a) * widen(b) >> type.bits);
}

Bits saturate_s32(int64_t value) {
  return static_cast<Bits>(
      std::clamp<int64_t>(value, std::numeric_limits<int32_t>::min(), std::numeric_limits<int32_t>::max()));
}

/// Decodes an instruction that also has a form for two 16-bit halves.
template <class Function>
void compute_packed_or_plain(Decoding& d, Function function) {
  const std::optional<uint32_t> packed = d.take_any({"u16x2", "s16x2"});
  if (!packed) {
    compute_integer(d, function);
    return;
  }
  d.form().type = {*packed == 0 ? ScalarType::Kind::unsigned_integer : ScalarType::Kind::signed_integer, 16};
  compute(d, [](Form f, Bits a, Bits b) {
    return (Function{}(f, a, b) & 0xffff) | Function{}(f, a >> 16, b >> 16) << 16;
  });
}

enum class CarryOperation : uint8_t { add, subtract, multiply_low, multiply_high };

/// Sources: the operands, then the carry. Results: the value, then the carry if there are two.
void run_with_carry(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  const ScalarType type = instruction.form.type;
  const auto operation = static_cast<CarryOperation>(instruction.form.option);
  for_each_lane(lanes, [&](int lane) {
    const auto source = [&](int i) { return type.zero_extend(registers.get(instruction.sources[i], lane)); };
    Bits first = source(0);
    if (operation == CarryOperation::multiply_low) first = type.zero_extend(first * source(1));
    if (operation == CarryOperation::multiply_high)
      first = type.zero_extend(high_product(type, first, source(1)));
    const Wide rest = Wide{source(instruction.source_count - 2)} + (source(instruction.source_count - 1) & 1);
    const Wide total = operation == CarryOperation::subtract ? first - rest : first + rest;
    registers.set(instruction.results[0], lane, static_cast<Bits>(total));
    if (instruction.result_count == 2)
      registers.set(instruction.results[1], lane, (total >> type.bits) != 0 ? 1 : 0);
  });
}

/// Decodes `add.cc`, `addc` and their kin. Returns false for a plain instruction.
bool decode_carry(Decoding& d, CarryOperation operation) {
  const bool carry_in = d.opcode().ends_with('c');
  const bool carry_out = d.take("cc");
  if (!carry_in && !carry_out) return false;
  take_integer_type(d);
  d.form().option = static_cast<uint32_t>(operation);
  d.instruction.handler = run_with_carry;
  d.add_operands(operation == CarryOperation::add || operation == CarryOperation::subtract ? 2 : 3);
  d.add_source(carry_in ? d.builder().carry_flag() : d.builder().literal(0));
  if (carry_out) d.add_result(d.builder().carry_flag(), kPredicate);
  return true;
}

void decode_add(Decoding& d) {
  if (decode_carry(d, CarryOperation::add)) return;
  if (d.take("sat")) {
    d.take_required({"s32"});
    compute(d, [](Form, Bits a, Bits b) { return saturate_s32(kB32.sign_extend(a) + kB32.sign_extend(b)); });
  } else {
    compute_packed_or_plain(d, [](Form, Bits a, Bits b) { return a + b; });
  }
}

void decode_sub(Decoding& d) {
  if (decode_carry(d, CarryOperation::subtract)) return;
  if (d.take("sat")) {
    d.take_required({"s32"});
    compute(d, [](Form, Bits a, Bits b) { return saturate_s32(kB32.sign_extend(a) - kB32.sign_extend(b)); });
  } else {
    compute_integer(d, [](Form, Bits a, Bits b) { return a - b; });
  }
}

void decode_mul(Decoding& d) {
  if (d.take("lo")) {
    compute_integer(d, [](Form, Bits a, Bits b) { return a * b; });
  } else if (d.take("hi")) {
    compute_integer(d, [](Form f, Bits a, Bits b) { return high_product(f.type, a, b); });
  } else {
    d.take_required({"wide"});
    compute_integer(d, [](Form f, Bits a, Bits b) { return f.type.extend(a) * f.type.extend(b); });
  }
}

void decode_mad(Decoding& d) {
  if (d.take("wide")) {
    compute_integer(d,
                    [](Form f, Bits a, Bits b, Bits c) { return f.type.extend(a) * f.type.extend(b) + c; });
  } else if (d.take_required({"lo", "hi"}) == 0) {
    if (decode_carry(d, CarryOperation::multiply_low)) return;
    compute_integer(d, [](Form, Bits a, Bits b, Bits c) { return a * b + c; });
  } else if (!decode_carry(d, CarryOperation::multiply_high)) {
    compute_integer(d, [](Form f, Bits a, Bits b, Bits c) { return high_product(f.type, a, b) + c; });
  }
}

Bits quotient(ScalarType type, Bits a, Bits b) {
  if (!type.is_signed()) return type.zero_extend(a) / type.zero_extend(b);
  // The host traps on the lowest value over -1.
  return type.sign_extend(b) == -1 ? -a : static_cast<Bits>(type.sign_extend(a) / type.sign_extend(b));
}

void run_division(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  const ScalarType type = instruction.form.type;
  // An undefined divisor only makes the result undefined.
  for_each_lane(lanes & registers.defined(instruction.sources[1]), [&](int lane) {
    const Bits a = registers.get(instruction.sources[0], lane);
    const Bits b = registers.get(instruction.sources[1], lane);
    if (type.zero_extend(b) == 0) warp.fail(FaultKind::trap, instruction, lane, "divides an integer by zero");
    const Bits whole = quotient(type, a, b);
    registers.set(instruction.results[0], lane, instruction.form.option != 0 ? a - whole * b : whole);
  });
}

void decode_division(Decoding& d) {
  take_integer_type(d);
  d.form().option = d.opcode() == "rem" ? 1 : 0;
  d.instruction.handler = run_division;
  d.add_operands(2);
}

template <bool kMaximum>
void decode_extreme(Decoding& d) {
  d.form().saturate = d.take("relu");
  compute_packed_or_plain(d, [](Form f, Bits a, Bits b) {
    const Bits chosen = f.type.less(a, b) == kMaximum ? b : a;
    return f.saturate && f.type.less(chosen, 0) ? 0 : chosen;
  });
}

void decode_abs(Decoding& d) {
  compute_integer(d, [](Form f, Bits a) { return f.type.less(a, 0) ? -a : a; });
}

void decode_neg(Decoding& d) {
  compute_integer(d, [](Form, Bits a) { return -a; });
}

void decode_sad(Decoding& d) {
  compute_integer(d, [](Form f, Bits a, Bits b, Bits c) { return c + (f.type.less(a, b) ? b - a : a - b); });
}

}  // namespace

DecoderTable integer_decoders() {
  return {{"add", decode_add},           {"addc", decode_add},
          {"sub", decode_sub},           {"subc", decode_sub},
          {"mul", decode_mul},           {"mad", decode_mad},
          {"madc", decode_mad},          {"div", decode_division},
          {"rem", decode_division},      {"min", decode_extreme<false>},
          {"max", decode_extreme<true>}, {"abs", decode_abs},
          {"neg", decode_neg},           {"sad", decode_sad}};
}

}  // namespace gradplan::simulator
