// Branches, barriers and exits. The warp runs most of these itself.

#include "simulator/instructions/decoder.h"
#include "simulator/interpreter/warp.h"

namespace gradplan::simulator {
namespace {

void decode_branch(Decoding& d) {
  d.take("uni");
  d.instruction.flow = Flow::branch;
  if (d.opcode() == "brx") {
    d.take_required({"idx"});
    d.add_source(d.take_operand(), kB32);
  }
  const Symbol target = d.resolve(d.take_operand(), Symbol::Kind::label);
  d.instruction.immediate = target.value;
  d.form().option = target.label_count;
}

void decode_ret(Decoding& d) {
  d.take("uni");
  const std::optional<uint32_t> label = d.builder().return_label();
  d.instruction.flow = label ? Flow::branch : Flow::exit;
  d.instruction.immediate = label.value_or(0);
}

void decode_exit(Decoding& d) { d.instruction.flow = Flow::exit; }

void decode_trap(Decoding& d) {
  d.instruction.flow = Flow::effect;
  d.instruction.handler = [](const Instruction& instruction, Warp& warp, LaneMask lanes) {
    warp.fail(FaultKind::trap, instruction, std::countr_zero(lanes), "reached a trap instruction");
  };
}

void run_warp_barrier(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  warp.block().addresses.shared_history().catch_up();
  const Epoch now = warp.block().memory.advance_time();
  const RegisterFile::Words& members = warp.registers().low(instruction.sources[0]);
  PartialBarriers& barriers = warp.partial_barriers();
  if (warp.exited() == 0 && (lanes & members[0]) == warp.live()) {
    barriers.warps[warp.thread(0) / kWarpSize] = now;
    return;
  }
  for_each_lane(lanes, [&](int lane) { barriers.lanes[lane] = {now, lanes & members[lane]}; });
}

void decode_warp_barrier(Decoding& d) {
  d.take_required({"sync"});
  d.instruction.flow = Flow::collective;
  d.instruction.handler = run_warp_barrier;
  d.add_source(d.take_operand(), kB32);
}

void decode_block_barrier(Decoding& d) {
  d.take("cta");
  d.instruction.flow = Flow::barrier;
  BarrierKind kind = d.take("aligned") || d.opcode() == "bar" ? BarrierKind::aligned : BarrierKind::unaligned;
  const uint32_t action = d.take_required({"sync", "red", "arrive"});
  const bool reduces = action == 1;
  if (reduces) {
    kind = std::array{BarrierKind::count, BarrierKind::all,
                      BarrierKind::any}[d.take_required({"popc", "and", "or"})];
    d.take_required({kind == BarrierKind::count ? "u32" : "pred"});
    d.add_result(d.take_operand());
  }
  d.add_source(d.take_operand(), kB32);
  if (reduces) {
    if (d.operands_left() > 1) d.reject("a reduction over part of a block is not supported");
    d.add_source(d.take_operand(), kPredicate);
  } else if (action == 2 || d.has_operand()) {
    kind = action == 2 ? BarrierKind::arrive : BarrierKind::counted;
    d.add_source(d.take_operand(), kB32);
  }
  d.form().option = static_cast<uint32_t>(kind);
}

void decode_barrier(Decoding& d) {
  if (d.take("warp")) {
    decode_warp_barrier(d);
  } else {
    decode_block_barrier(d);
  }
}

}  // namespace

DecoderTable control_decoders() {
  return {{"bra", decode_branch}, {"brx", decode_branch},  {"ret", decode_ret},        {"exit", decode_exit},
          {"trap", decode_trap},  {"bar", decode_barrier}, {"barrier", decode_barrier}};
}

}  // namespace gradplan::simulator
