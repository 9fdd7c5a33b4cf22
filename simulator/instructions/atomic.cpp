// Atomics and fences.

#include "simulator/instructions/float_bits.h"
#include "simulator/instructions/memory_access.h"

namespace gradplan::simulator {
namespace {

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

void release(Warp& warp, LaneMask lanes) {
  warp.block().memory.advance_time();
  warp.block().fences.release(warp.accessor(Space::global), lanes);
}

void acquire(Warp& warp, LaneMask lanes) { warp.block().fences.acquire(warp.accessor(Space::global), lanes); }

void run_fence(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  if (instruction.form.acquires) acquire(warp, lanes);
  if (instruction.form.releases) release(warp, lanes);
}

template <class T>
void run_atomic(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  Block& block = warp.block();
  Form form = instruction.form;
  const RegisterIndex b = instruction.sources[1];
  const RegisterIndex c = instruction.sources[instruction.source_count - 1];
  for (const RegisterIndex source : {b, c})
    warp.require_defined(instruction, source, lanes, "an atomic update");
  const bool observes = instruction.result_count != 0;

  if (form.releases) release(warp, lanes);
  for (MemoryAccess access(instruction, warp, Address::of(instruction), lanes, AccessKind::atomic, sizeof(T));
       access.next_window();) {
    Region& region = access.region();
    const bool is_global = access.space() == Space::global;
    form.flush = form.type == kF32 && is_global;
    for_each_lane(access.lanes(), [&](int lane) {
      const uint64_t offset = access.offset(lane);
      if (!region.is_initialised<T>(offset))
        access.fail(FaultKind::uninitialised, lane, ", which nothing has written");
      const T old = region.load<T>(offset);
      region.store(offset,
                   static_cast<T>(updated(form, old, registers.get(b, lane), registers.get(c, lane))));
      if (observes) registers.set(instruction.results[0], lane, old);
      if (!is_global || !form.spans_blocks || !block.kernel.has_fences) return;
      for (uint64_t byte = offset; byte < offset + sizeof(T); byte += 4)
        block.fences.note_atomic({&region.history(), byte / 4}, warp.accessor(Space::global).in_lane(lane),
                                 observes);
    });
  }
  if (observes) registers.mark_defined(instruction.results[0], lanes);
  if (form.acquires) acquire(warp, lanes);
}

/// An order within the block alone counts for nothing: there, only barriers order accesses.
void take_ordering(Decoding& d, bool by_default) {
  Form& form = d.form();
  form.spans_blocks = d.take_any({"cta", "gpu", "gl", "sys"}) != 0;
  const std::optional<uint32_t> order = d.take_any({"relaxed", "acquire", "release", "acq_rel", "sc"});
  form.acquires = form.spans_blocks && (order ? *order == 1 || *order > 2 : by_default);
  form.releases = form.spans_blocks && (order ? *order >= 2 : by_default);
  if (form.acquires || form.releases) d.builder().note_fence();
  d.instruction.flow = Flow::effect;
}

void decode_fence(Decoding& d) {
  take_ordering(d, true);
  d.instruction.handler = run_fence;
}

void decode_atomic(Decoding& d) {
  take_ordering(d, false);
  d.form().space = d.take_space();
  const ScalarType type = d.form().type = d.take_type();
  d.form().option = d.take_required({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
  const auto update = static_cast<Update>(d.form().option);
  if (type.bits < 16) d.reject("needs a type of 16 bits or more");
  if (type.is_float() && (update != Update::add || type.bits == 16))
    d.reject("only f32 and f64 sums are supported");
  d.instruction.handler = type.bits == 16   ? run_atomic<uint16_t>
                          : type.bits == 32 ? run_atomic<uint32_t>
                                            : run_atomic<uint64_t>;
  if (d.opcode() == "atom") d.add_result(d.take_operand());
  add_address(d);
  d.add_source(d.take_operand(), type);
  if (update == Update::compare_and_swap) d.add_source(d.take_operand(), type);
  if (take_cache_hints(d)) d.take_operand();
}

}  // namespace

DecoderTable atomic_decoders() {
  return {{"atom", decode_atomic}, {"red", decode_atomic}, {"fence", decode_fence}, {"membar", decode_fence}};
}

}  // namespace gradplan::simulator
