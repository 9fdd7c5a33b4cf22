#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "simulator/interpreter/kernel.h"
#include "simulator/interpreter/kernel_builder.h"

namespace gradplan::simulator {

/// Adds the statement's instruction to the kernel. An opcode, suffix or operand that no decoder takes is a
/// Fault: nothing is ever ignored.
void decode(const ptx::Statement& statement, KernelBuilder& builder);

/// One statement on its way to an instruction. A decoder takes the suffixes that it knows, and the operands
/// from left to right.
class Decoding {
 public:
  Decoding(const ptx::Statement& statement, KernelBuilder& builder);

  Instruction instruction;

  std::string_view opcode() const { return opcode_; }
  KernelBuilder& builder() { return builder_; }
  Form& form() { return instruction.form; }
  [[noreturn]] void reject(std::string_view reason) const;

  bool take(std::string_view suffix);
  /// The position in `choices` of the suffix that was there.
  std::optional<uint32_t> take_any(std::initializer_list<std::string_view> choices);
  uint32_t take_required(std::initializer_list<std::string_view> choices);
  /// Takes the first type that is left.
  ScalarType take_type();
  Space take_space();
  /// Takes .rn, .rz, .rm or .rp into the form.
  bool take_rounding();
  /// Whether the first type that is left is a floating-point one, or a pair of them.
  bool has_float_type() const;

  bool has_operand() const { return next_operand_ < statement_.operands.size(); }
  size_t operands_left() const { return statement_.operands.size() - next_operand_; }
  const ptx::Operand& peek_operand() const;
  const ptx::Operand& take_operand();
  /// The elements of the next operand, which is `{a, b, ...}` or, if `count` is 1, may be bare.
  std::span<const ptx::Operand> take_vector(size_t count);
  Symbol resolve(const ptx::Operand& operand, Symbol::Kind kind);

  void add_result(RegisterIndex index, ScalarType type);
  void add_result(const ptx::Operand& operand);
  /// Adds the `p` of `d|p`, if there is one.
  bool add_second_result();
  void add_source(RegisterIndex index);
  void add_source(const ptx::Operand& operand, ScalarType type);
  /// Takes `d, a, b, ...`, with sources of the form's type.
  void add_operands(int source_count);

  /// Says that the instruction only moves the bits of its first `count` sources.
  void moves_bits_of(uint8_t count);

  void finish();

 private:
  const ptx::Statement& statement_;
  KernelBuilder& builder_;
  std::string_view opcode_;
  std::vector<std::string_view> suffixes_;
  size_t next_operand_ = 0;
  bool took_second_result_ = false;
};

using Decoder = void (*)(Decoding&);
using DecoderTable = std::map<std::string_view, Decoder>;

// The families of instructions. Where integer and float instructions share an opcode, the type chooses.
DecoderTable integer_decoders();
DecoderTable float_decoders();
DecoderTable bit_decoders();
DecoderTable move_decoders();
DecoderTable conversion_decoders();
DecoderTable memory_decoders();
DecoderTable atomic_decoders();
DecoderTable async_copy_decoders();
DecoderTable matrix_decoders();
DecoderTable collective_decoders();
DecoderTable control_decoders();

}  // namespace gradplan::simulator
