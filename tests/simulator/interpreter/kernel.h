#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tests/simulator/ptx/syntax.h"
#include "tests/simulator/ptx/types.h"

/// A kernel decoded for the interpreter. Every operand is a register: literals and special registers get one
/// that is filled before the kernel runs.
namespace gradplan::simulator {

class Warp;
struct Instruction;

constexpr int kWarpSize = 32;
using LaneMask = uint32_t;
using RegisterIndex = uint32_t;
constexpr RegisterIndex kNoRegister = ~RegisterIndex{0};

/// Runs an instruction for the given lanes of a warp.
using Handler = void (*)(const Instruction&, Warp&, LaneMask);

enum class Flow : uint8_t {
  compute,      ///< A pure function of the sources. Undefined sources give undefined results.
  select,       ///< As compute, but the last source chooses which of the first two matters.
  bitwise_and,  ///< As compute, but a source of all zeros decides the result alone.
  bitwise_or,   ///< As compute, but a source of all ones decides the result alone.
  effect,       ///< The handler checks its sources and marks its results itself.
  collective,   ///< An effect that waits for the lanes named by its last source.
  branch,       ///< To the label `immediate`, or with a source, to that many labels further.
  barrier,      ///< Number `immediate`. The form's option is a BarrierKind.
  exit,
};

/// At all kinds but the first, every thread must arrive at the same instruction. The last three also reduce a
/// predicate over the block.
enum class BarrierKind : uint8_t { unaligned, aligned, count, all, any };

enum class Rounding : uint8_t { nearest, zero, down, up };

/// An instruction's suffixes.
struct Form {
  ScalarType type = kB64;
  ScalarType source_type = kB64;
  Space space = Space::generic;
  Rounding rounding = Rounding::nearest;
  bool flush = false;
  bool saturate = false;
  uint32_t option = 0;  ///< Its meaning is the handler's.
};

struct Instruction {
  Handler handler = nullptr;
  Flow flow = Flow::compute;
  uint8_t result_count = 0;
  uint8_t source_count = 0;
  bool guard_negated = false;
  RegisterIndex guard = kNoRegister;
  std::array<RegisterIndex, 4> results{};
  std::array<RegisterIndex, 5> sources{};
  int line = 0;
  Form form;
  Bits immediate = 0;
};

enum class Special : uint8_t {
  thread,
  block_size,
  block,
  grid_size,
  lane,
  warp,
  lane_mask,
  dynamic_shared_size
};

struct SpecialRegister {
  RegisterIndex index = 0;
  Special kind = Special::thread;
  /// The axis. For a lane mask, which lanes are in it: 1 for lower ones, 2 for this one, 4 for higher ones.
  uint32_t option = 0;
};

struct Literal {
  RegisterIndex index = 0;
  Bits value = 0;
};

/// A parameter, or a variable in shared or local memory.
struct KernelVariable {
  std::string name;
  Space space = Space::shared;
  uint64_t address = 0;  ///< In its space. Variables lie far apart, so that an overrun hits no other.
  uint64_t offset = 0;   ///< In the storage behind its space.
  uint64_t bytes = 0;
};

constexpr uint64_t kVariableSpacing = uint64_t{1} << 20;
constexpr uint64_t kDynamicSharedAddress = kVariableSpacing;

/// What `cvta` adds to an address in `space`.
constexpr uint64_t generic_base(Space space) {
  const bool on_chip = space == Space::shared || space == Space::local || space == Space::parameter;
  return on_chip ? static_cast<uint64_t>(space) << 40 : 0;
}

struct Kernel {
  std::string name;
  std::vector<Instruction> instructions;
  std::vector<uint32_t> labels;  ///< Each label's instruction.
  std::vector<std::string> register_names;
  std::vector<Literal> literals;
  std::vector<SpecialRegister> special_registers;
  std::vector<KernelVariable> parameters;
  std::vector<KernelVariable> variables;
  uint64_t parameter_bytes = 0;
  uint64_t static_shared_bytes = 0;
  uint64_t local_bytes = 0;
  std::optional<ptx::Extent> required_threads;
  std::optional<ptx::Extent> max_threads;
  std::optional<std::vector<ptx::ArgumentRange>> argument_ranges;
};

}  // namespace gradplan::simulator
