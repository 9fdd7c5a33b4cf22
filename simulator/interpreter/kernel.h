#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "simulator/lanes.h"
#include "simulator/ptx/syntax.h"
#include "simulator/ptx/types.h"

/// A kernel decoded for the interpreter. Every operand is a register: literals and special registers get one
/// that is filled before the kernel runs.
namespace gradplan::simulator {

class Warp;
struct Instruction;

using RegisterIndex = uint32_t;
constexpr RegisterIndex kNoRegister = ~RegisterIndex{0};

/// Register 0 is always defined, and stands for the sources that an instruction lacks. Eight for the
/// interpreter's own use follow.
constexpr RegisterIndex kFirstScratchRegister = 1;
constexpr RegisterIndex kReservedRegisters = 9;

/// Runs an instruction for the given lanes of a warp.
using Handler = void (*)(const Instruction&, Warp&, LaneMask);

enum class Flow : uint8_t {
  compute,     ///< A pure function of at most four sources.
  effect,      ///< The handler checks its sources and marks its results itself.
  collective,  ///< An effect that waits for the lanes named by its last source.
  branch,      ///< To the label `immediate`, or with a source, to that many labels further.
  barrier,     ///< The first source is its number, and the form's option is a BarrierKind.
  exit,
};

/// How undefined bits of the sources reach the results of an instruction that computes.
enum class Spread : uint8_t {
  whole,
  piecewise,     ///< Each 16 bits depend on the same 16 of the sources.
  bitwise_and,   ///< As piecewise, but a source of all zeros decides the result alone.
  bitwise_or,    ///< As piecewise, but a source of all ones decides the result alone.
  selection,     ///< As piecewise, but the last source chooses which of the first two matters.
  pair,          ///< The first source gives the high half, and the second the low one.
  halves_apart,  ///< The low halves give the first result, and the high ones the second.
  rearranged,    ///< The bits of the first `moved_sources` only move, as the other sources say.
};

enum class BarrierKind : uint8_t {
  unaligned,  ///< For the whole block. At the next four, all of it must arrive at the same instruction.
  aligned,
  count,  ///< This and the next two reduce the second source, a predicate, over the block.
  all,
  any,
  counted,  ///< For as many threads as the second source says.
  arrive,   ///< As counted, but the warp does not wait.
};

enum class Rounding : uint8_t { nearest, zero, down, up };

/// An instruction's suffixes.
struct Form {
  ScalarType type = kB64;
  ScalarType source_type = kB64;
  Space space = Space::generic;
  Rounding rounding = Rounding::nearest;
  bool flush = false;
  bool saturate = false;
  bool acquires = false;
  bool releases = false;
  bool spans_blocks = false;
  uint32_t option = 0;  ///< Its meaning is the handler's.
};

struct Instruction {
  Handler handler = nullptr;
  Handler vectorised = nullptr;  ///< If there is one, it replaces the handler when several lanes compute.
  Flow flow = Flow::compute;
  Spread spread = Spread::whole;
  uint8_t moved_sources = 0;
  uint8_t result_count = 0;
  uint8_t result_bits = 0;  ///< The declared width of the widest result.
  uint8_t source_count = 0;
  bool guard_negated = false;
  RegisterIndex guard = kNoRegister;
  std::array<RegisterIndex, 4> results{};
  std::array<RegisterIndex, 11> sources{};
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
  std::vector<std::string> opcodes;  ///< With suffixes. Empty for an instruction that only helps the next.
  std::vector<uint32_t> labels;      ///< Each label's instruction.
  std::vector<std::string> register_names;
  std::vector<Literal> literals;
  std::vector<SpecialRegister> special_registers;
  std::vector<KernelVariable> parameters;
  std::vector<KernelVariable> variables;
  uint64_t parameter_bytes = 0;
  uint64_t static_shared_bytes = 0;
  uint64_t local_bytes = 0;
  bool has_fences = false;
  std::optional<ptx::Extent> required_threads;
  std::optional<ptx::Extent> max_threads;
  std::optional<std::vector<ptx::ArgumentRange>> argument_ranges;
};

}  // namespace gradplan::simulator
