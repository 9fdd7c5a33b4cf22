// Loads and stores.

#include <utility>

#include "simulator/instructions/lanewise.h"
#include "simulator/instructions/memory_access.h"

namespace gradplan::simulator {
namespace {

using Words = RegisterFile::Words;

void mark_partly_loaded(const Instruction& instruction, RegisterFile& registers, const MemoryAccess& access) {
  Cause cause;
  const PerLane<uint16_t> initialised = access.initialised_bytes(cause);
  const uint32_t bytes = instruction.form.type.bytes();
  for (uint32_t i = 0; i < instruction.result_count; ++i) {
    Pieces pieces;
    for (uint32_t piece = 0; piece < 4; ++piece) {
      // The pieces that extend an element depend on all of it.
      const auto needed =
          static_cast<uint32_t>((2 * piece + 2 <= bytes ? 3U << 2 * piece : low_bits(bytes)) << i * bytes);
      pieces[piece] = lanes_where([&](int lane) { return (initialised[lane] & needed) == needed; });
    }
    registers.mark(instruction.results[i], access.lanes(), pieces, instruction.result_bits, cause);
  }
}

template <class T, int kCount>
struct Load {
  static void run(const Instruction& instruction, Warp& warp, LaneMask lanes) {
    RegisterFile& registers = warp.registers();
    const auto kind = static_cast<AccessKind>(instruction.form.option);
    for (MemoryAccess access(instruction, warp, Address::of(instruction), lanes, kind, kCount * sizeof(T));
         access.next_window();) {
      PerLane<std::array<T, kCount>> rows;
      const bool initialised = access.read(rows);
      std::array<Words, kCount> low;
      for (int lane = 0; lane < kWarpSize; ++lane) {
        for (int i = 0; i < kCount; ++i) low[i][lane] = static_cast<uint32_t>(rows[lane][i]);
      }
      for (int i = 0; i < kCount; ++i) {
        const RegisterIndex result = instruction.results[i];
        registers.set_low(result, access.lanes(), low[i]);
        registers.mark_defined(result, access.lanes());
        if constexpr (sizeof(T) == 8) {
          Words high;
          for (int lane = 0; lane < kWarpSize; ++lane) high[lane] = rows[lane][i] >> 32;
          registers.set_high(result, access.lanes(), high);
        }
      }
      if (needs_extension(instruction)) extend(instruction, registers, access.lanes());
      if (!initialised) mark_partly_loaded(instruction, registers, access);
    }
  }

  static bool needs_extension(const Instruction& instruction) {
    return instruction.result_bits > 8 * sizeof(T) &&
           (instruction.result_bits == 64 || instruction.form.type.is_signed());
  }

  static void extend(const Instruction& instruction, RegisterFile& registers, LaneMask lanes) {
    for (int i = 0; i < kCount; ++i) {
      const RegisterIndex result = instruction.results[i];
      for_each_lane(lanes, [&](int lane) {
        registers.set(result, lane, instruction.form.type.extend(registers.low(result)[lane]));
      });
    }
  }
};

void poison_undefined(const Instruction& instruction, Warp& warp, const MemoryAccess& access) {
  const uint32_t bytes = instruction.form.type.bytes();
  for (uint32_t i = 0; i + 1 < instruction.source_count; ++i) {
    const RegisterIndex source = instruction.sources[i + 1];
    const Pieces pieces = warp.registers().pieces(source);
    for (uint32_t byte = 0; byte < bytes; byte += 2) {
      const LaneMask undefined = access.lanes() & ~pieces[byte / 2];
      if (!access.holds_undefined_values())
        warp.require_defined(instruction, source, undefined, "a value stored in global memory");
      for_each_lane(undefined, [&](int lane) {
        access.region().poison(access.offset(lane) + i * bytes + byte, std::min(bytes, 2U));
      });
    }
  }
}

template <class T, int kCount>
struct Store {
  static void run(const Instruction& instruction, Warp& warp, LaneMask lanes) {
    const RegisterFile& registers = warp.registers();
    std::array<const Words*, kCount> low;
    std::array<const Words*, kCount> high;
    LaneMask defined = lanes;
    for (int i = 0; i < kCount; ++i) {
      low[i] = &registers.low(instruction.sources[i + 1]);
      high[i] = &registers.high(instruction.sources[i + 1]);
      defined &= registers.defined(instruction.sources[i + 1]);
    }
    PerLane<std::array<T, kCount>> rows;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < kCount; ++i)
        rows[lane][i] = static_cast<T>(Bits{(*high[i])[lane]} << 32 | (*low[i])[lane]);
    }
    for (MemoryAccess access(instruction, warp, Address::of(instruction), lanes, AccessKind::write,
                             kCount * sizeof(T));
         access.next_window();) {
      Region& region = access.region();
      for_each_lane(access.lanes(), [&](int lane) { region.store(access.offset(lane), rows[lane]); });
      if (defined != lanes) poison_undefined(instruction, warp, access);
    }
  }
};

template <template <class, int> class Operation, class T>
Handler handler_for(Decoding& d, size_t count) {
  if (count == 1) return Operation<T, 1>::run;
  if (count == 2) return Operation<T, 2>::run;
  if constexpr (sizeof(T) < 8) return Operation<T, 4>::run;
  d.reject("an access has at most 16 bytes");
}

/// Takes the suffixes that loads and stores share, and returns the vector's length.
template <template <class, int> class Operation>
size_t take_access_form(Decoding& d) {
  // These are all checked as plain accesses, which can only find more races.
  d.take_any({"weak", "volatile", "relaxed", "acquire", "release"});
  d.take_any({"cta", "gpu", "sys"});
  d.form().space = d.take_space();
  d.form().type = d.take_type();
  d.instruction.flow = Flow::effect;
  const size_t count = d.take("v2") ? 2 : d.take("v4") ? 4 : 1;
  switch (d.form().type.bits) {
    case 8: d.instruction.handler = handler_for<Operation, uint8_t>(d, count); break;
    case 16: d.instruction.handler = handler_for<Operation, uint16_t>(d, count); break;
    case 32: d.instruction.handler = handler_for<Operation, uint32_t>(d, count); break;
    case 64: d.instruction.handler = handler_for<Operation, uint64_t>(d, count); break;
    default: d.reject("memory cannot hold a predicate");
  }
  return count;
}

void decode_ld(Decoding& d) {
  const bool cached = d.take("nc") || d.opcode() == "ldu";
  d.form().option = static_cast<uint32_t>(cached ? AccessKind::cached_read : AccessKind::read);
  for (const ptx::Operand& element : d.take_vector(take_access_form<Load>(d))) d.add_result(element);
  add_address(d);
  if (cached && d.form().space == Space::shared) d.reject("shared memory has no cache");
  if (take_cache_hints(d)) d.take_operand();
}

void decode_st(Decoding& d) {
  const size_t count = take_access_form<Store>(d);
  add_address(d);
  for (const ptx::Operand& element : d.take_vector(count)) d.add_source(element, d.form().type);
  if (take_cache_hints(d)) d.take_operand();
}

// A prefetch never faults, whatever its address.
void decode_prefetch(Decoding& d) {
  d.take_required({"L1", "L2", "L2::evict_last", "L2::evict_normal"});
  take_address(d, d.take_space());
  d.instruction.flow = Flow::effect;
  d.instruction.handler = [](const Instruction&, Warp&, LaneMask) {};
}

void decode_createpolicy(Decoding& d) {
  d.take_required({"fractional"});
  d.take_required({"L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"});
  d.take_any({"L2::evict_first", "L2::evict_unchanged"});
  compute_integer(d, [](Form) { return 0; });
  if (d.has_operand()) d.take_operand();
}

}  // namespace

DecoderTable memory_decoders() {
  return {{"ld", decode_ld},
          {"ldu", decode_ld},
          {"st", decode_st},
          {"prefetch", decode_prefetch},
          {"createpolicy", decode_createpolicy}};
}

}  // namespace gradplan::simulator
