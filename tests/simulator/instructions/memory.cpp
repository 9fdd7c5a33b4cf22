// Loads, stores and atomics.
//
// Global memory never takes or gives an undefined value without a fault. Shared and local memory pass them
// on, as registers do, since compilers speculate loads from variables that they can see.

#include "tests/simulator/instructions/float_bits.h"
#include "tests/simulator/instructions/lanewise.h"
#include "tests/simulator/instructions/memory_access.h"

namespace gradplan::simulator {
namespace {

bool holds_undefined_values(Space space) { return space == Space::shared || space == Space::local; }

template <class T>
struct Load {
  static void run(const Instruction& instruction, Warp& warp, LaneMask lanes) {
    RegisterFile& registers = warp.registers();
    const ScalarType type = instruction.form.type;
    const uint32_t count = instruction.result_count;
    MemoryAccess access(instruction, warp, lanes, static_cast<AccessKind>(instruction.form.option),
                        count * sizeof(T));
    for (uint32_t i = 0; i < count; ++i) registers.mark_defined(instruction.results[i], lanes);
    for_each_lane(lanes, [&](int lane) {
      const auto [region, start] = access.locate(lane);
      for (uint32_t i = 0; i < count; ++i) {
        const uint64_t offset = start + i * sizeof(T);
        if (region->template is_initialised<T>(offset)) {
          registers[instruction.results[i]][lane] = type.extend(region->template load<T>(offset));
        } else if (holds_undefined_values(access.space())) {
          const Cause::Kind kind =
              access.space() == Space::shared ? Cause::shared_memory : Cause::local_memory;
          registers.mark_undefined(instruction.results[i], lane,
                                   Cause::at(instruction, kind, access.address() + i * sizeof(T)));
        } else {
          access.fail(FaultKind::uninitialised, lane, ", which nothing has written");
        }
      }
    });
  }
};

template <class T>
struct Store {
  static void run(const Instruction& instruction, Warp& warp, LaneMask lanes) {
    RegisterFile& registers = warp.registers();
    const uint32_t count = instruction.source_count - 1U;
    MemoryAccess access(instruction, warp, lanes, AccessKind::write, count * sizeof(T));
    for_each_lane(lanes, [&](int lane) {
      const Place place = access.locate(lane);
      for (uint32_t i = 0; i < count; ++i) {
        const RegisterIndex source = instruction.sources[i + 1];
        if (registers.is_defined(source, lane)) {
          place.region->store(place.offset + i * sizeof(T), static_cast<T>(registers[source][lane]));
        } else if (holds_undefined_values(access.space())) {
          place.region->poison(place.offset + i * sizeof(T), sizeof(T));
        } else {
          warp.require_defined(instruction, source, lane_bit(lane), "a value stored in global memory");
        }
      }
    });
  }
};

enum class Update : uint8_t {
  add,
  min,
  max,
  bit_and,
  bit_or,
  bit_xor,
  exchange,
  compare_and_swap,
  increment,
  decrement
};

Bits updated(Form form, Bits old, Bits b, Bits c) {
  const ScalarType type = form.type;
  b = type.zero_extend(b);
  switch (static_cast<Update>(form.option)) {
    case Update::add:
      if (type == kF32) return write_float(form, read_float<float>(form, old) + read_float<float>(form, b));
      if (type == kF64) return write_float(form, read_float<double>(form, old) + read_float<double>(form, b));
      return old + b;
    case Update::min: return type.less(old, b) ? old : b;
    case Update::max: return type.less(old, b) ? b : old;
    case Update::bit_and: return old & b;
    case Update::bit_or: return old | b;
    case Update::bit_xor: return old ^ b;
    case Update::exchange: return b;
    case Update::compare_and_swap: return old == b ? c : old;
    case Update::increment: return old >= b ? 0 : old + 1;
    case Update::decrement: return old == 0 || old > b ? b : old - 1;
  }
  return old;
}

template <class T>
struct Atomic {
  static void run(const Instruction& instruction, Warp& warp, LaneMask lanes) {
    RegisterFile& registers = warp.registers();
    const RegisterIndex b = instruction.sources[1];
    const RegisterIndex c = instruction.sources[instruction.source_count - 1];
    for (const RegisterIndex source : {b, c})
      warp.require_defined(instruction, source, lanes, "an atomic update");
    MemoryAccess access(instruction, warp, lanes, AccessKind::atomic, sizeof(T));
    for_each_lane(lanes, [&](int lane) {
      const Place place = access.locate(lane);
      if (!place.region->is_initialised<T>(place.offset)) {
        access.fail(FaultKind::uninitialised, lane, ", which nothing has written");
      }
      Form form = instruction.form;
      form.flush = form.type == kF32 && access.space() == Space::global;
      const T old = place.region->load<T>(place.offset);
      place.region->store(place.offset,
                          static_cast<T>(updated(form, old, registers[b][lane], registers[c][lane])));
      registers[instruction.results[0]][lane] = old;
    });
    registers.mark_defined(instruction.results[0], lanes);
  }
};

/// Takes the suffixes that all accesses share, and chooses the handler by the element's size.
template <template <class> class Operation>
void take_access_form(Decoding& d) {
  d.take_any({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"});
  d.take_any({"cta", "gpu", "sys"});
  d.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.take_any(
      {"L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::evict_unchanged", "L1::no_allocate"});
  d.take_any({"L2::64B", "L2::128B", "L2::256B"});
  d.form().space = d.take_space();
  d.form().type = d.take_type();
  d.instruction.flow = Flow::effect;
  switch (d.form().type.bits) {
    case 8: d.instruction.handler = Operation<uint8_t>::run; break;
    case 16: d.instruction.handler = Operation<uint16_t>::run; break;
    case 32: d.instruction.handler = Operation<uint32_t>::run; break;
    case 64: d.instruction.handler = Operation<uint64_t>::run; break;
    default: d.reject("memory cannot hold a predicate");
  }
}

size_t take_vector_length(Decoding& d) { return d.take("v2") ? 2 : d.take("v4") ? 4 : 1; }

void add_address(Decoding& d) {
  const ptx::Operand& address = d.take_operand();
  if (address.kind != ptx::Operand::Kind::address) d.reject("expected an address in brackets");
  d.instruction.immediate = address.value;
  if (address.name.empty()) {
    d.add_source(d.builder().literal(0));
    return;
  }

  const Symbol base = d.builder().resolve(address.name, d.instruction.line);
  if (base.kind == Symbol::Kind::variable) {
    Space& space = d.form().space;
    const bool is_call_parameter = space == Space::parameter && base.space == Space::local;
    if (space != Space::generic && space != base.space && !is_call_parameter) {
      d.reject(fmt::format("'{}' is in {} memory", address.name, to_string(base.space)));
    }
    space = base.space;
  } else {
    d.form().source_type = base.type;
  }
  d.add_source({.name = address.name}, kB64);
}

void decode_ld(Decoding& d) {
  const bool cached = d.take("nc") || d.opcode() == "ldu";
  take_access_form<Load>(d);
  d.form().option = static_cast<uint32_t>(cached ? AccessKind::cached_read : AccessKind::read);
  for (const ptx::Operand& element : d.take_vector(take_vector_length(d))) d.add_result(element);
  add_address(d);
}

void decode_st(Decoding& d) {
  take_access_form<Store>(d);
  add_address(d);
  for (const ptx::Operand& element : d.take_vector(take_vector_length(d)))
    d.add_source(element, d.form().type);
}

void decode_atomic(Decoding& d) {
  take_access_form<Atomic>(d);
  const ScalarType type = d.form().type;
  d.form().option = d.take_required({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
  const auto update = static_cast<Update>(d.form().option);
  if (type.is_float() && (update != Update::add || type.bits == 16))
    d.reject("only f32 and f64 sums are supported");
  d.add_result(d.opcode() == "atom" ? d.take_operand() : ptx::Operand{.name = "_"});
  add_address(d);
  d.add_source(d.take_operand(), type);
  if (update == Update::compare_and_swap) d.add_source(d.take_operand(), type);
}

}  // namespace

DecoderTable memory_decoders() {
  return {{"ld", decode_ld},
          {"ldu", decode_ld},
          {"st", decode_st},
          {"atom", decode_atomic},
          {"red", decode_atomic}};
}

}  // namespace gradplan::simulator
