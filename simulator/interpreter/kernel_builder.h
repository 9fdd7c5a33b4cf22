#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "simulator/interpreter/kernel.h"
#include "simulator/ptx/syntax.h"

namespace gradplan::simulator {

/// What a name stands for.
struct Symbol {
  enum class Kind : uint8_t { reg, variable, label };

  Kind kind = Kind::reg;
  uint64_t value = 0;  ///< A register's index, a variable's address in its space, or a label's index.
  ScalarType type;
  Space space = Space::registers;
  uint32_t label_count = 1;  ///< A list of branch targets is a run of labels.
};

using Scope = std::unordered_map<std::string, Symbol>;

/// A literal's bits as an operand of `type`. Throws a Fault if it is of the wrong kind.
Bits literal_bits(const ptx::Operand& literal, ScalarType type, int line);

/// Resolves names, lays out variables and inlines calls, while the decoders turn statements into
/// instructions.
class KernelBuilder {
 public:
  /// `globals` holds the module's global and constant variables.
  static Kernel build(const ptx::Function& function, const ptx::Module& module, const Scope& globals);

  /// Throws a Fault if nothing has that name.
  Symbol resolve(const std::string& name, int line);
  RegisterIndex literal(Bits value);
  RegisterIndex temporary();
  RegisterIndex carry_flag();
  void note_fence() { kernel_.has_fences = true; }
  void emit(const Instruction& instruction, const std::string& opcode = {});

  /// The label that `ret` jumps to. There is none in the kernel's own body.
  std::optional<uint32_t> return_label() const;

 private:
  struct Call {
    const ptx::Function* function = nullptr;
    uint32_t return_label = 0;
  };

  KernelBuilder(const ptx::Module& module, const Scope& globals) : module_(module), globals_(globals) {}

  RegisterIndex new_register(const std::string& name);
  uint32_t new_label();
  Symbol place(const ptx::Variable& variable, Space space);
  void bind(const std::string& name, const Symbol& symbol, int line);
  void declare(const ptx::Variable& variable);
  std::optional<Symbol> import_symbol(const std::string& name);
  void add_body(const std::vector<ptx::Statement>& body);
  void add_branch_targets(const ptx::Statement& statement);
  void inline_call(const ptx::Statement& statement);

  const ptx::Module& module_;
  const Scope& globals_;
  Kernel kernel_;
  Scope imported_;
  std::vector<Scope> scopes_;
  std::vector<Call> calls_;
  std::map<Bits, RegisterIndex> literals_;
  std::vector<std::pair<uint32_t, uint32_t>> label_aliases_;
  RegisterIndex carry_flag_ = kNoRegister;
};

}  // namespace gradplan::simulator
