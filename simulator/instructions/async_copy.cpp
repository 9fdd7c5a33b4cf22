// cp.async. A copy writes its destination at some time between its start and the wait, so it counts as a
// write at both, and in between the bytes are in flight: any access to them is a fault.

#include <algorithm>
#include <cstring>

#include "simulator/instructions/memory_access.h"

namespace gradplan::simulator {
namespace {

// After the destination, the sources of a copy are these.
constexpr int kSourceBase = 1;
constexpr int kSourceOffset = 2;
constexpr int kSourceSize = 3;

/// How many bytes each lane reads. The form's type says whether the operand is a size, or a predicate that
/// makes it 0.
PerLane<uint32_t> source_sizes(const Instruction& instruction, Warp& warp, LaneMask lanes, uint32_t bytes) {
  warp.require_defined(instruction, instruction.sources[kSourceSize], lanes, "the size of a copy");
  PerLane<uint32_t> sizes = warp.registers().low(instruction.sources[kSourceSize]);
  if (instruction.form.type == kPredicate) {
    for (uint32_t& size : sizes) size = (size & 1) != 0 ? 0 : bytes;
  }
  if (const LaneMask beyond = lanes & lanes_where([&](int lane) { return sizes[lane] > bytes; })) {
    const int lane = std::countr_zero(beyond);
    warp.fail(FaultKind::out_of_bounds, instruction, lane,
              fmt::format("gives a copy of {} bytes a source size of {}", bytes, sizes[lane]));
  }
  return sizes;
}

template <uint32_t kBytes>
void run_copy(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  using Row = std::array<std::byte, kBytes>;
  const PerLane<uint32_t> sizes = source_sizes(instruction, warp, lanes, kBytes);
  const Address source{instruction.sources[kSourceBase],
                       warp.registers().get(instruction.sources[kSourceOffset], 0), kB64, Space::global};

  PerLane<Row> rows{};
  for (LaneMask left = lanes & lanes_where([&](int lane) { return sizes[lane] != 0; }); left != 0;) {
    const uint32_t size = sizes[std::countr_zero(left)];
    const LaneMask alike = left & lanes_where([&](int lane) { return sizes[lane] == size; });
    left &= ~alike;
    for (MemoryAccess access(instruction, warp, source, alike, AccessKind::read, size, kBytes);
         access.next_window();) {
      const Region& region = access.region();
      for_each_lane(access.lanes(), [&](int lane) {
        const uint64_t offset = access.offset(lane);
        const bool initialised = size == kBytes ? region.is_initialised<Row>(offset)
                                                : region.initialised_bits(offset, size) == low_bits(size);
        if (!initialised) access.fail(FaultKind::uninitialised, lane, ", which nothing has written");
        if (size == kBytes) {
          rows[lane] = region.load<Row>(offset);
        } else {
          region.read(offset, std::span(rows[lane]).first(size));
        }
      });
    }
  }

  AsyncCopies& copies = warp.async_copies();
  for (MemoryAccess access(instruction, warp, Address::of(instruction), lanes, AccessKind::write, kBytes);
       access.next_window();) {
    Region& region = access.region();
    for_each_lane(access.lanes(), [&](int lane) { region.store_in_flight(access.offset(lane), rows[lane]); });
    copies.in_flight.push_back({&instruction, access.warp_access(), access.shift(), copies.committed});
  }
  warp.block().has_async_copies = true;
}

void run_commit(const Instruction& /*unused*/, Warp& warp, LaneMask lanes) {
  PerLane<uint32_t>& committed = warp.async_copies().committed;
  for (int lane = 0; lane < kWarpSize; ++lane) committed[lane] += lanes >> lane & 1;
}

void land(const AsyncCopies::Copy& copy, Warp& warp, LaneMask lanes) {
  WarpAccess access = copy.destination;
  access.lanes = lanes;
  AddressMap& addresses = warp.block().addresses;
  if (const auto conflict = addresses.shared_history().record(access, warp.accessor(Space::shared)))
    fail_race(*copy.instruction, warp, access, access.offsets[conflict->lane] + copy.shift, *conflict);
  Region& region = addresses.shared_memory();
  for_each_lane(lanes, [&](int lane) { region.land(access.offsets[lane], access.bytes); });
}

/// Lands all of each lane's committed groups but the latest `immediate`.
void run_wait(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  AsyncCopies& copies = warp.async_copies();
  const auto pending = static_cast<uint32_t>(instruction.immediate);
  for (AsyncCopies::Copy& copy : copies.in_flight) {
    const LaneMask due = lanes & copy.destination.lanes & lanes_where([&](int lane) {
                           return copies.committed[lane] - copy.groups[lane] > pending;
                         });
    if (due != 0) land(copy, warp, due);
    copy.destination.lanes &= ~due;
  }
  std::erase_if(copies.in_flight, [](const AsyncCopies::Copy& copy) { return copy.destination.lanes == 0; });
}

void run_wait_all(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  run_commit(instruction, warp, lanes);
  run_wait(instruction, warp, lanes);
}

void decode_copy(Decoding& d) {
  const bool bypasses_l1 = d.take_required({"ca", "cg"}) == 1;
  const bool has_policy = take_cache_hints(d);
  d.form().space = d.take_space();
  if (d.form().space != Space::shared || d.take_space() != Space::global) d.reject("needs .shared.global");
  add_address(d);
  const Address source = take_address(d, Space::global);
  if (source.type.bits != 64) d.reject("a global address has 64 bits");
  d.add_source(source.base);
  d.add_source(d.builder().literal(source.offset));

  const Bits bytes = literal_bits(d.take_operand(), kB32, d.instruction.line);
  if (bytes != 16 && (bypasses_l1 || (bytes != 4 && bytes != 8)))
    d.reject(".ca copies 4, 8 or 16 bytes, and .cg 16");
  d.instruction.handler = bytes == 4 ? run_copy<4> : bytes == 8 ? run_copy<8> : run_copy<16>;
  if (d.operands_left() > (has_policy ? 1 : 0)) {
    const ptx::Operand& size = d.take_operand();
    if (size.kind == ptx::Operand::Kind::name) d.form().type = d.resolve(size, Symbol::Kind::reg).type;
    d.add_source(size, kB32);
  } else {
    d.add_source(d.builder().literal(bytes));
  }
  if (has_policy) d.take_operand();
}

void decode_cp(Decoding& d) {
  d.take_required({"async"});
  d.instruction.flow = Flow::effect;
  if (d.take("commit_group")) {
    d.instruction.handler = run_commit;
  } else if (d.take("wait_all")) {
    d.instruction.handler = run_wait_all;
  } else if (d.take("wait_group")) {
    d.instruction.handler = run_wait;
    d.instruction.immediate = literal_bits(d.take_operand(), kB32, d.instruction.line);
  } else {
    decode_copy(d);
  }
}

}  // namespace

DecoderTable async_copy_decoders() { return {{"cp", decode_cp}}; }

}  // namespace gradplan::simulator
