#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "simulator/ptx/types.h"

/// PTX as written, with no name resolved.
namespace gradplan::simulator::ptx {

struct Operand {
  enum class Kind : uint8_t { name, integer, f32, f64, address, list };

  Kind kind = Kind::name;
  std::string name;      ///< Also the base of an address.
  Bits value = 0;        ///< A literal's bits, or the offset after a name.
  bool negated = false;  ///< `!p`
  std::vector<Operand> elements;
};

struct Variable {
  std::string name;
  Space space = Space::registers;
  ScalarType type;
  uint64_t alignment = 1;
  uint64_t bytes = 0;
  std::optional<uint64_t> register_count;  ///< `%r<9>`
  bool external = false;
  std::vector<Operand> initializer;
  int line = 0;
};

struct Statement {
  enum class Kind : uint8_t { instruction, label, branch_targets, variable, scope };

  Kind kind = Kind::instruction;
  int line = 0;
  std::string name;  ///< The label, or the opcode with its suffixes.
  std::optional<Operand> guard;
  std::vector<Operand> operands;
  std::optional<Operand> second_result;  ///< The `p` of `d|p`.
  Variable variable;
  std::vector<Statement> body;
};

using Extent = std::array<uint32_t, 3>;

inline uint64_t volume(const Extent& extent) { return uint64_t{extent[0]} * extent[1] * extent[2]; }

struct Function {
  std::string name;
  bool is_kernel = false;
  int line = 0;
  std::vector<Variable> results;
  std::vector<Variable> parameters;
  std::optional<Extent> required_threads;
  std::optional<Extent> max_threads;
  std::vector<Statement> body;
};

/// What a `// gradplan.arguments` comment says of one pointer parameter.
struct ArgumentRange {
  bool readable = false;
  bool writable = false;
  uint64_t bytes = 0;
};

struct Module {
  int version = 0;               ///< 78 for PTX 7.8.
  int target = 0;                ///< 80 for sm_80.
  bool target_is_exact = false;  ///< sm_90a runs on nothing newer.
  std::vector<Variable> variables;
  std::vector<Function> functions;  ///< Only those with a body.
  std::map<std::string, std::vector<ArgumentRange>> argument_ranges;
};

}  // namespace gradplan::simulator::ptx
