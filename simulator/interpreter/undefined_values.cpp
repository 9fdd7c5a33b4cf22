#include "simulator/interpreter/undefined_values.h"

#include <span>

#include "simulator/interpreter/warp.h"

namespace gradplan::simulator {
namespace {

template <class Function>
Pieces each_piece(Function function) {
  return {function(0), function(1), function(2), function(3)};
}

/// The lanes in which a piece of the register has this value.
LaneMask lanes_with(const RegisterFile& registers, RegisterIndex index, int piece, Bits mask, Bits value) {
  return lanes_where(
      [&](int lane) { return (registers.get(index, lane) >> piece * kPieceBits & mask) == (value & mask); });
}

Pieces spread_piecewise(const Instruction& instruction, const RegisterFile& registers) {
  Pieces all = whole(kAllLanes);
  for (int i = 0; i < instruction.source_count; ++i) {
    const Pieces source = registers.pieces(instruction.sources[i]);
    all = each_piece([&](int piece) { return all[piece] & source[piece]; });
  }
  return all;
}

Pieces spread_bitwise(const Instruction& instruction, const RegisterFile& registers, Bits deciding) {
  const Bits mask = instruction.form.type == kPredicate ? 1 : low_bits(kPieceBits);
  Pieces result = spread_piecewise(instruction, registers);
  for (const RegisterIndex index : {instruction.sources[0], instruction.sources[1]}) {
    const Pieces source = registers.pieces(index);
    for (int piece = 0; piece * kPieceBits < instruction.form.type.bits; ++piece)
      result[piece] |= source[piece] & lanes_with(registers, index, piece, mask, deciding);
  }
  return result;
}

Pieces spread_selection(const Instruction& instruction, const RegisterFile& registers) {
  const Pieces a = registers.pieces(instruction.sources[0]);
  const Pieces b = registers.pieces(instruction.sources[1]);
  const LaneMask first = registers.true_lanes(instruction.sources[2]);
  const LaneMask decided = registers.defined(instruction.sources[2]);
  return each_piece([&](int piece) { return decided & ((a[piece] & first) | (b[piece] & ~first)); });
}

/// Runs the instruction on masks of the undefined bits, which go wherever the bits themselves do.
std::array<Pieces, 4> spread_rearranged(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  Instruction shadow = instruction;
  LaneMask steered = kAllLanes;
  for (int i = 0; i < instruction.source_count; ++i) {
    if (i >= instruction.moved_sources) {
      steered &= registers.defined(instruction.sources[i]);
      continue;
    }
    const Pieces source = registers.pieces(instruction.sources[i]);
    shadow.sources[i] = kFirstScratchRegister + i;
    for_each_lane(lanes, [&](int lane) {
      Bits undefined = 0;
      for (int piece = 0; piece < 4; ++piece) {
        if (!has_lane(source[piece], lane)) undefined |= low_bits(kPieceBits) << piece * kPieceBits;
      }
      registers.set(shadow.sources[i], lane, undefined);
    });
  }
  for (int i = 0; i < instruction.result_count; ++i) shadow.results[i] = kFirstScratchRegister + 4 + i;
  shadow.handler(shadow, warp, lanes);

  std::array<Pieces, 4> results{};
  for (int i = 0; i < instruction.result_count; ++i) {
    results[i] = each_piece([&](int piece) {
      return steered & lanes_with(registers, shadow.results[i], piece, low_bits(kPieceBits), 0);
    });
  }
  return results;
}

/// Blames a source in the first of `lanes`.
Cause find_cause(const Instruction& instruction, const RegisterFile& registers, LaneMask lanes) {
  const int lane = std::countr_zero(lanes);
  const auto& sources = instruction.sources;
  if (instruction.spread == Spread::selection) {
    if (!has_lane(registers.defined(sources[2]), lane)) return registers.cause(sources[2], lane);
    return registers.cause(sources[has_lane(registers.true_lanes(sources[2]), lane) ? 0 : 1], lane);
  }
  for (const RegisterIndex source : std::span(sources).first(instruction.source_count)) {
    if (!has_lane(registers.defined(source), lane)) return registers.cause(source, lane);
  }
  return {};
}

}  // namespace

Definedness spread_undefined(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  const RegisterFile& registers = warp.registers();
  Definedness spread;
  Pieces& first = spread.results[0];
  switch (instruction.spread) {
    case Spread::whole: break;
    case Spread::piecewise: first = spread_piecewise(instruction, registers); break;
    case Spread::bitwise_and: first = spread_bitwise(instruction, registers, 0); break;
    case Spread::bitwise_or: first = spread_bitwise(instruction, registers, ~Bits{0}); break;
    case Spread::selection: first = spread_selection(instruction, registers); break;
    case Spread::pair:
      first = {registers.defined(instruction.sources[1]), registers.defined(instruction.sources[0])};
      break;
    case Spread::halves_apart:
      first = spread_piecewise(instruction, registers);
      spread.results[1][0] = first[1];
      break;
    case Spread::rearranged: spread.results = spread_rearranged(instruction, warp, lanes); break;
  }
  const LaneMask spoiled =
      instruction.spread == Spread::selection ? lanes & ~(first[0] & first[1] & first[2] & first[3]) : lanes;
  if (spoiled != 0) spread.cause = find_cause(instruction, registers, spoiled);
  return spread;
}

}  // namespace gradplan::simulator
