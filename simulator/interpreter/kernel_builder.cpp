#include "simulator/interpreter/kernel_builder.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "simulator/instructions/decoder.h"
#include "simulator/interpreter/register_reuse.h"
#include "simulator/ptx/lexer.h"

namespace gradplan::simulator {
namespace {

using ptx::reject;
using StatementKind = ptx::Statement::Kind;

constexpr uint64_t kMaxStaticSharedBytes = uint64_t{48} * 1024;
constexpr uint64_t kMaxLocalBytes = uint64_t{512} * 1024;
constexpr uint64_t kMaxParameterBytes = 4096;

std::optional<SpecialRegister> find_special_register(std::string_view name) {
  static const std::map<std::string_view, Special> kPerAxis{{"%tid.", Special::thread},
                                                            {"%ntid.", Special::block_size},
                                                            {"%ctaid.", Special::block},
                                                            {"%nctaid.", Special::grid_size}};
  static const std::map<std::string_view, SpecialRegister> kOthers{
      {"%laneid", {.kind = Special::lane}},
      {"%warpid", {.kind = Special::warp}},
      {"%dynamic_smem_size", {.kind = Special::dynamic_shared_size}},
      {"%lanemask_lt", {.kind = Special::lane_mask, .option = 1}},
      {"%lanemask_eq", {.kind = Special::lane_mask, .option = 2}},
      {"%lanemask_le", {.kind = Special::lane_mask, .option = 3}},
      {"%lanemask_gt", {.kind = Special::lane_mask, .option = 4}},
      {"%lanemask_ge", {.kind = Special::lane_mask, .option = 6}}};
  if (const auto found = kOthers.find(name); found != kOthers.end()) return found->second;
  const auto found = kPerAxis.find(name.substr(0, name.size() - 1));
  if (found == kPerAxis.end() || name.back() < 'x' || name.back() > 'z') return std::nullopt;
  return SpecialRegister{.kind = found->second, .option = static_cast<uint32_t>(name.back() - 'x')};
}

void check_limit(const ptx::Function& function, const char* what, uint64_t bytes, uint64_t limit) {
  if (bytes <= limit) return;
  reject(function.line, fmt::format("kernel '{}' has {} bytes of {}, and the limit is {}", function.name,
                                    bytes, what, limit));
}

}  // namespace

Bits literal_bits(const ptx::Operand& literal, ScalarType type, int line) {
  using Kind = ptx::Operand::Kind;
  if (literal.kind == Kind::integer && !type.is_float()) return literal.value;
  if (literal.kind == Kind::f32 && (type == kF32 || type == kB32)) return literal.value;
  if (literal.kind == Kind::f64 && (type == kF64 || type == kB64)) return literal.value;
  if (literal.kind == Kind::f64 && type == kF32) {
    return std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(literal.value)));
  }
  reject(line, "an operand does not fit its type");
}

Kernel KernelBuilder::build(const ptx::Function& function, const ptx::Module& module, const Scope& globals) {
  KernelBuilder builder(module, globals);
  Kernel& kernel = builder.kernel_;
  kernel.name = function.name;
  kernel.required_threads = function.required_threads;
  kernel.max_threads = function.max_threads;

  builder.scopes_.emplace_back();
  for (const ptx::Variable& parameter : function.parameters) {
    builder.bind(parameter.name, builder.place(parameter, Space::parameter), parameter.line);
  }
  builder.add_body(function.body);
  builder.emit({.flow = Flow::exit, .line = function.line});
  for (const auto& [alias, label] : builder.label_aliases_) kernel.labels[alias] = kernel.labels[label];

  check_limit(function, "parameters", kernel.parameter_bytes, kMaxParameterBytes);
  check_limit(function, "static shared memory", kernel.static_shared_bytes, kMaxStaticSharedBytes);
  check_limit(function, "local memory", kernel.local_bytes, kMaxLocalBytes);
  reuse_registers(kernel);
  return std::move(kernel);
}

Symbol KernelBuilder::resolve(const std::string& name, int line) {
  for (size_t depth = scopes_.size(); depth-- > 0;) {
    if (const auto found = scopes_[depth].find(name); found != scopes_[depth].end()) return found->second;
  }
  if (const auto found = imported_.find(name); found != imported_.end()) return found->second;
  const std::optional<Symbol> symbol = import_symbol(name);
  if (!symbol) reject(line, fmt::format("unknown name '{}'", name));
  return imported_[name] = *symbol;
}

// A kernel pays only for the special registers and the module's shared variables that it names.
std::optional<Symbol> KernelBuilder::import_symbol(const std::string& name) {
  if (const auto found = globals_.find(name); found != globals_.end()) return found->second;
  if (name == "WARP_SZ") return Symbol{.value = literal(kWarpSize), .type = kB32};
  if (std::optional<SpecialRegister> special = find_special_register(name)) {
    special->index = new_register(name);
    kernel_.special_registers.push_back(*special);
    return Symbol{.value = special->index, .type = kB32};
  }
  const auto variable = std::ranges::find(module_.variables, name, &ptx::Variable::name);
  if (variable == module_.variables.end() || variable->space != Space::shared) return std::nullopt;
  if (!variable->external) return place(*variable, Space::shared);
  return Symbol{.kind = Symbol::Kind::variable, .value = kDynamicSharedAddress, .space = Space::shared};
}

RegisterIndex KernelBuilder::new_register(const std::string& name) {
  kernel_.register_names.push_back(name);
  return static_cast<RegisterIndex>(kernel_.register_names.size() - 1);
}

void KernelBuilder::emit(const Instruction& instruction, const std::string& opcode) {
  kernel_.instructions.push_back(instruction);
  kernel_.opcodes.push_back(opcode);
}

uint32_t KernelBuilder::new_label() {
  kernel_.labels.push_back(0);
  return static_cast<uint32_t>(kernel_.labels.size() - 1);
}

RegisterIndex KernelBuilder::literal(Bits value) {
  const auto [entry, is_new] = literals_.try_emplace(value);
  if (is_new) {
    entry->second = new_register("a literal");
    kernel_.literals.push_back({entry->second, value});
  }
  return entry->second;
}

RegisterIndex KernelBuilder::temporary() { return new_register("a temporary"); }

RegisterIndex KernelBuilder::carry_flag() {
  if (carry_flag_ == kNoRegister) carry_flag_ = new_register("CC.CF");
  return carry_flag_;
}

std::optional<uint32_t> KernelBuilder::return_label() const {
  return calls_.empty() ? std::nullopt : std::optional(calls_.back().return_label);
}

Symbol KernelBuilder::place(const ptx::Variable& variable, Space space) {
  uint64_t& used = space == Space::parameter ? kernel_.parameter_bytes
                   : space == Space::shared  ? kernel_.static_shared_bytes
                                             : kernel_.local_bytes;
  std::vector<KernelVariable>& list = space == Space::parameter ? kernel_.parameters : kernel_.variables;
  const uint64_t offset = (used + variable.alignment - 1) / variable.alignment * variable.alignment;
  // The address is no better aligned than the declaration promises.
  const uint64_t address = kDynamicSharedAddress + (list.size() + 1) * kVariableSpacing + variable.alignment;
  used = offset + variable.bytes;
  list.push_back({variable.name, space, address, offset, variable.bytes});
  return {.kind = Symbol::Kind::variable, .value = address, .space = space};
}

void KernelBuilder::bind(const std::string& name, const Symbol& symbol, int line) {
  if (!scopes_.back().emplace(name, symbol).second) reject(line, fmt::format("'{}' is declared twice", name));
}

void KernelBuilder::declare(const ptx::Variable& variable) {
  if (!variable.initializer.empty() || variable.space == Space::global || variable.space == Space::constant) {
    reject(variable.line, fmt::format("'{}' must be declared outside functions", variable.name));
  }
  if (variable.space != Space::registers) {
    // The parameters of calls live in local memory.
    const Space space = variable.space == Space::shared ? Space::shared : Space::local;
    bind(variable.name, place(variable, space), variable.line);
    return;
  }
  for (uint64_t i = 0; i < variable.register_count.value_or(1); ++i) {
    const std::string name = variable.register_count ? variable.name + std::to_string(i) : variable.name;
    bind(name, {.value = new_register(name), .type = variable.type}, variable.line);
  }
}

void KernelBuilder::add_body(const std::vector<ptx::Statement>& body) {
  scopes_.emplace_back();
  for (const ptx::Statement& statement : body) {
    if (statement.kind != StatementKind::label) continue;
    bind(statement.name, {.kind = Symbol::Kind::label, .value = new_label()}, statement.line);
  }
  for (const ptx::Statement& statement : body) {
    switch (statement.kind) {
      case StatementKind::label:
        kernel_.labels[scopes_.back().at(statement.name).value] =
            static_cast<uint32_t>(kernel_.instructions.size());
        break;
      case StatementKind::branch_targets: add_branch_targets(statement); break;
      case StatementKind::variable: declare(statement.variable); break;
      case StatementKind::scope: add_body(statement.body); break;
      case StatementKind::instruction:
        if (statement.name == "call" || statement.name == "call.uni") {
          inline_call(statement);
        } else {
          decode(statement, *this);
        }
        break;
    }
  }
  scopes_.pop_back();
}

void KernelBuilder::add_branch_targets(const ptx::Statement& statement) {
  const Symbol list{.kind = Symbol::Kind::label,
                    .value = kernel_.labels.size(),
                    .label_count = static_cast<uint32_t>(statement.operands.size())};
  for (const ptx::Operand& operand : statement.operands) {
    const Symbol target = resolve(operand.name, statement.line);
    if (target.kind != Symbol::Kind::label) reject(statement.line, "a branch target must be a label");
    label_aliases_.emplace_back(new_label(), target.value);
  }
  bind(statement.name, list, statement.line);
}

// call (results), function, (arguments);
void KernelBuilder::inline_call(const ptx::Statement& statement) {
  const int line = statement.line;
  const auto& operands = statement.operands;
  const auto name = std::ranges::find(operands, ptx::Operand::Kind::name, &ptx::Operand::kind);
  if (name == operands.end() || statement.guard) reject(line, "only plain, direct calls are supported");
  const auto function = std::ranges::find(module_.functions, name->name, &ptx::Function::name);
  if (function == module_.functions.end()) {
    reject(line, fmt::format("the module does not define the function '{}'", name->name));
  }
  if (std::ranges::find(calls_, &*function, &Call::function) != calls_.end()) {
    reject(line, "recursion is not supported");
  }

  Scope parameters;
  const auto pass = [&](const std::vector<ptx::Variable>& formal, const std::vector<ptx::Operand>& actual) {
    if (formal.size() != actual.size()) reject(line, "the call does not match the function's parameters");
    for (size_t i = 0; i < formal.size(); ++i) parameters[formal[i].name] = resolve(actual[i].name, line);
  };
  pass(function->results, operands.front().elements);
  pass(function->parameters, operands.back().elements);

  std::vector<Scope> caller_scopes = std::exchange(scopes_, {parameters});
  calls_.push_back({&*function, new_label()});
  add_body(function->body);
  kernel_.labels[calls_.back().return_label] = static_cast<uint32_t>(kernel_.instructions.size());
  calls_.pop_back();
  scopes_ = std::move(caller_scopes);
}

}  // namespace gradplan::simulator
