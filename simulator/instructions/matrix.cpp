// mma and ldmatrix. The layouts are those of the PTX ISA's sections "Matrix Fragments for mma.m16n8k8" and
// "Matrix Fragments for mma.m16n8k16 with floating point type". Lane 4g + t is member t of group g.

#include <bit>
#include <cmath>
#include <cstring>

#include "simulator/instructions/float_bits.h"
#include "simulator/instructions/memory_access.h"

namespace gradplan::simulator {
namespace {

using Words = RegisterFile::Words;

// The registers of A come first among the sources, then these.
constexpr int kFirstB = 4;
constexpr int kFirstC = 6;

void require_whole_warp(const Instruction& instruction, const Warp& warp, LaneMask lanes) {
  if (lanes == kAllLanes) return;
  warp.fail(FaultKind::divergence, instruction, std::countr_zero(lanes),
            fmt::format("needs its whole warp, but lane {} takes no part", std::countr_one(lanes)));
}

/// A register holds one element. The hardware ignores its low 13 bits.
struct Tf32 {
  static constexpr int kPerRegister = 1;
  static float element(uint32_t word, int /*unused*/) { return std::bit_cast<float>(word & 0xffffe000); }
};

/// A register holds two elements that follow each other along k.
struct Bf16 {
  static constexpr int kPerRegister = 2;
  static float element(uint32_t word, int i) {
    return std::bit_cast<float>(i == 0 ? word << 16 : word & 0xffff0000);
  }
};

struct F16 {
  static constexpr int kPerRegister = 2;
  static float element(uint32_t word, int i) { return from_f16(i == 0 ? word : word >> 16); }
};

/// The lanes of those groups in which all four of `lanes` are.
LaneMask whole_groups(LaneMask lanes) {
  return (lanes & lanes >> 1 & lanes >> 2 & lanes >> 3 & 0x11111111) * 0xf;
}

/// An element of D is defined if its row of A, its column of B and its element of C are.
void mark_product(const Instruction& instruction, RegisterFile& registers) {
  const auto& sources = instruction.sources;
  const auto defined = [&](int source) { return registers.defined(sources[source]); };
  const LaneMask columns = whole_groups(defined(kFirstB) & defined(kFirstB + 1));
  std::array<LaneMask, 4> sound{};
  std::array<Cause, 4> causes;
  for (int i = 0; i < 4; ++i) {
    sound[i] = defined(kFirstC + i) & whole_groups(defined(i / 2) & defined(i / 2 + 2));
    for (int t = 0; t < 4; ++t) {
      if (!has_lane(columns, 4 * (2 * t + i % 2))) sound[i] &= ~(0x11111111U << t);
    }
    for (const int source : {kFirstC + i, kFirstB, kFirstB + 1, i / 2, i / 2 + 2}) {
      if (defined(source) != kAllLanes)
        causes[i] = registers.cause(sources[source], std::countr_one(defined(source)));
    }
  }
  for (int i = 0; i < 4; ++i)
    registers.mark(instruction.results[i], kAllLanes, whole(sound[i]), 32, causes[i]);
}

/// Both shapes are 16 by 8, with eight registers' worth of k. Register j of that depth is, for row g + 8h of
/// A, in source h + 2(j / 4), and for column g of B, in source j / 4; in both, at member j % 4 of group g.
template <class Type>
void run_mma(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  using Row = float __attribute__((vector_size(32)));
  constexpr int kPer = Type::kPerRegister;
  require_whole_warp(instruction, warp, lanes);
  RegisterFile& registers = warp.registers();
  const auto source = [&](int i) -> const Words& { return registers.low(instruction.sources[i]); };

  std::array<std::array<PerLane<float>, kPer>, 4> a;
  for (int i = 0; i < 4; ++i) {
    for (int part = 0; part < kPer; ++part) {
      for (int lane = 0; lane < kWarpSize; ++lane) a[i][part][lane] = Type::element(source(i)[lane], part);
    }
  }
  // A row's columns are kept in the order 0, 2, 4, 6, 1, 3, 5, 7, as two registers of C hold them.
  Row b[8][kPer];
  for (int j = 0; j < 8; ++j) {
    std::array<uint32_t, 8> words;
    for (int i = 0; i < 8; ++i) words[i] = source(kFirstB + j / 4)[4 * (2 * (i % 4) + i / 4) + j % 4];
    for (int part = 0; part < kPer; ++part) {
      std::array<float, 8> row;
      for (int i = 0; i < 8; ++i) row[i] = Type::element(words[i], part);
      b[j][part] = std::bit_cast<Row>(row);
    }
  }

  std::array<Words, 4> d;
  for (int h = 0; h < 2; ++h) {
    Row sums[8] = {};
    for (int j = 0; j < 8; ++j) {
      for (int part = 0; part < kPer; ++part) {
        for (int g = 0; g < 8; ++g) sums[g] += a[h + 2 * (j / 4)][part][4 * g + j % 4] * b[j][part];
      }
    }
    const auto flat = std::bit_cast<std::array<std::array<std::array<float, 4>, 2>, 8>>(sums);
    for (int odd = 0; odd < 2; ++odd) {
      const Words& c = source(kFirstC + 2 * h + odd);
      PerLane<float> products;
      for (int g = 0; g < 8; ++g) std::memcpy(&products[4 * g], &flat[g][odd], sizeof(flat[g][odd]));
      for (int lane = 0; lane < kWarpSize; ++lane)
        d[2 * h + odd][lane] = f32_result(std::bit_cast<float>(c[lane]) + products[lane]);
    }
  }

  LaneMask defined = kAllLanes;
  for (int i = 0; i < kFirstC + 4; ++i) defined &= registers.defined(instruction.sources[i]);
  if (defined != kAllLanes) mark_product(instruction, registers);
  for (int i = 0; i < 4; ++i) {
    registers.set_low(instruction.results[i], kAllLanes, d[i]);
    if (defined == kAllLanes) registers.mark_defined(instruction.results[i], kAllLanes);
  }
}

/// Lanes 8m to 8m + 7 give the addresses of matrix m's rows. Member t of group g receives the elements 2t and
/// 2t + 1 of row g, or of column g with `.trans`.
template <bool kTransposed>
void run_ldmatrix(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  using Row = std::array<uint16_t, 8>;
  require_whole_warp(instruction, warp, lanes);
  PerLane<Row> rows;
  PerLane<uint16_t> initialised;
  initialised.fill(0xffff);
  bool is_sound = true;
  Cause cause;
  const auto row_lanes = static_cast<LaneMask>(low_bits(8 * instruction.result_count));
  for (MemoryAccess access(instruction, warp, Address::of(instruction), row_lanes, AccessKind::read,
                           sizeof(Row));
       access.next_window();) {
    if (access.space() != Space::shared)
      access.fail(FaultKind::forbidden_access, std::countr_zero(access.lanes()),
                  ", but ldmatrix is for shared memory");
    if (access.lanes() == row_lanes && access.read(rows)) break;
    const PerLane<uint16_t> bytes = access.initialised_bytes(cause);
    for_each_lane(access.lanes(), [&](int lane) {
      rows[lane] = access.region().load<Row>(access.offset(lane));
      initialised[lane] = bytes[lane];
    });
    is_sound = false;
  }

  RegisterFile& registers = warp.registers();
  for (int matrix = 0; matrix < instruction.result_count; ++matrix) {
    const auto row_of = [&](int lane, int half) {
      return 8 * matrix + (kTransposed ? 2 * (lane % 4) + half : lane / 4);
    };
    const auto column_of = [](int lane, int half) { return kTransposed ? lane / 4 : 2 * (lane % 4) + half; };
    Words words;
    if constexpr (kTransposed) {
      std::array<std::array<uint32_t, 8>, 4> pairs;
      for (int t = 0; t < 4; ++t) {
#pragma GCC unroll 1  // Or it is unrolled before it can be vectorised.
        for (int g = 0; g < 8; ++g)
          pairs[t][g] = rows[row_of(t, 0)][g] | uint32_t{rows[row_of(t, 1)][g]} << 16;
      }
#pragma GCC unroll 1
      for (int g = 0; g < 8; ++g) {
        for (int t = 0; t < 4; ++t) words[4 * g + t] = pairs[t][g];
      }
    } else {
      std::memcpy(&words, &rows[8 * matrix], sizeof(words));
    }
    const RegisterIndex result = instruction.results[matrix];
    registers.set_low(result, kAllLanes, words);
    registers.mark_defined(result, kAllLanes);
    if (is_sound) continue;
    const auto piece = [&](int half) {
      return lanes_where(
          [&](int lane) { return (initialised[row_of(lane, half)] >> 2 * column_of(lane, half) & 3) == 3; });
    };
    registers.mark(result, kAllLanes, {piece(0), piece(1)}, 32, cause);
  }
}

void take_suffixes(Decoding& d, std::initializer_list<std::string_view> suffixes) {
  for (const std::string_view suffix : suffixes) d.take_required({suffix});
}

/// Makes the instruction wait for the whole warp.
void finish_collective(Decoding& d, Handler handler) {
  take_suffixes(d, {"sync", "aligned"});
  d.instruction.flow = Flow::collective;
  d.instruction.handler = handler;
  d.add_source(d.builder().literal(kAllLanes));
}

void decode_mma(Decoding& d) {
  const bool is_tf32 = d.take_required({"m16n8k8", "m16n8k16"}) == 0;
  const bool is_f16 = !is_tf32 && d.take("f16");
  const std::string_view type = is_tf32 ? "tf32" : is_f16 ? "f16" : "bf16";
  if (!is_f16) d.take_required({type});
  take_suffixes(d, {"row", "col", "f32", type, "f32"});
  for (const ptx::Operand& element : d.take_vector(4)) d.add_result(element);
  for (const size_t count : {4, 2, 4}) {
    for (const ptx::Operand& element : d.take_vector(count)) d.add_source(element, kB32);
  }
  finish_collective(d, is_tf32 ? run_mma<Tf32> : is_f16 ? run_mma<F16> : run_mma<Bf16>);
}

void decode_ldmatrix(Decoding& d) {
  take_suffixes(d, {"m8n8", "b16"});
  d.form().space = d.take_space();
  for (const ptx::Operand& element : d.take_vector(1U << d.take_required({"x1", "x2", "x4"})))
    d.add_result(element);
  add_address(d);
  finish_collective(d, d.take("trans") ? run_ldmatrix<true> : run_ldmatrix<false>);
}

}  // namespace

DecoderTable matrix_decoders() { return {{"mma", decode_mma}, {"ldmatrix", decode_ldmatrix}}; }

}  // namespace gradplan::simulator
