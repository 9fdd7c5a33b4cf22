#include "simulator/instructions/decoder.h"

#include <algorithm>

#include "simulator/instructions/lanewise.h"
#include "simulator/instructions/vectorised.h"
#include "simulator/ptx/lexer.h"

namespace gradplan::simulator {
namespace {

Decoder find_decoder(const Decoding& decoding) {
  static const DecoderTable kFloat = float_decoders();
  static const DecoderTable kOthers = [] {
    DecoderTable table;
    for (const auto family :
         {integer_decoders, bit_decoders, move_decoders, conversion_decoders, memory_decoders,
          atomic_decoders, async_copy_decoders, matrix_decoders, collective_decoders, control_decoders}) {
      table.merge(family());
    }
    return table;
  }();
  const bool is_float = decoding.has_float_type() && kFloat.contains(decoding.opcode());
  const DecoderTable& table = is_float ? kFloat : kOthers;
  const auto found = table.find(decoding.opcode());
  if (found == table.end()) decoding.reject("the simulator does not know this instruction");
  return found->second;
}

/// Removes the first suffix that `parse` knows.
template <class T>
std::optional<T> take_first(std::vector<std::string_view>& suffixes,
                            std::optional<T> (*parse)(std::string_view)) {
  for (auto suffix = suffixes.begin(); suffix != suffixes.end(); ++suffix) {
    if (const std::optional<T> value = parse(*suffix)) {
      suffixes.erase(suffix);
      return value;
    }
  }
  return std::nullopt;
}

Handler find_vectorised(const std::string& name, const Instruction& instruction) {
  if (instruction.flow != Flow::compute || instruction.result_count != 1) return nullptr;
  for (auto [entry, end] = vectorised_forms().equal_range(name); entry != end; ++entry) {
    const VectorisedForm& form = entry->second;
    // `cvt` may extend its result to fill a wider register.
    if (form.source_count == instruction.source_count && form.result_bits >= instruction.result_bits)
      return form.handler;
  }
  return nullptr;
}

}  // namespace

void decode(const ptx::Statement& statement, KernelBuilder& builder) {
  Decoding decoding(statement, builder);
  find_decoder(decoding)(decoding);
  decoding.finish();
}

Decoding::Decoding(const ptx::Statement& statement, KernelBuilder& builder)
    : instruction{.line = statement.line}, statement_(statement), builder_(builder) {
  std::string_view rest = statement.name;
  for (size_t dot = rest.rfind('.'); dot != std::string_view::npos; dot = rest.rfind('.')) {
    suffixes_.insert(suffixes_.begin(), rest.substr(dot + 1));
    rest = rest.substr(0, dot);
  }
  opcode_ = rest;
  if (statement.guard) {
    instruction.guard = static_cast<RegisterIndex>(resolve(*statement.guard, Symbol::Kind::reg).value);
    instruction.guard_negated = statement.guard->negated;
  }
}

void Decoding::reject(std::string_view reason) const {
  ptx::reject(statement_.line, fmt::format("'{}': {}", statement_.name, reason));
}

bool Decoding::take(std::string_view suffix) {
  const auto found = std::ranges::find(suffixes_, suffix);
  if (found == suffixes_.end()) return false;
  suffixes_.erase(found);
  return true;
}

std::optional<uint32_t> Decoding::take_any(std::initializer_list<std::string_view> choices) {
  uint32_t position = 0;
  for (const std::string_view choice : choices) {
    if (take(choice)) return position;
    ++position;
  }
  return std::nullopt;
}

uint32_t Decoding::take_required(std::initializer_list<std::string_view> choices) {
  const std::optional<uint32_t> position = take_any(choices);
  if (!position) reject(fmt::format("needs a suffix such as .{}", *choices.begin()));
  return *position;
}

ScalarType Decoding::take_type() {
  const std::optional<ScalarType> type = take_first(suffixes_, parse_scalar_type);
  if (!type) reject("needs a type that the simulator knows");
  return *type;
}

Space Decoding::take_space() { return take_first(suffixes_, parse_space).value_or(Space::generic); }

bool Decoding::take_rounding() {
  const std::optional<uint32_t> rounding = take_any({"rn", "rz", "rm", "rp"});
  form().rounding = static_cast<Rounding>(rounding.value_or(0));
  return rounding.has_value();
}

bool Decoding::has_float_type() const {
  for (const std::string_view suffix : suffixes_) {
    if (suffix.ends_with("f16x2")) return true;
    if (const std::optional<ScalarType> type = parse_scalar_type(suffix)) return type->is_float();
  }
  return false;
}

const ptx::Operand& Decoding::peek_operand() const {
  if (!has_operand()) reject("too few operands");
  return statement_.operands[next_operand_];
}

const ptx::Operand& Decoding::take_operand() {
  const ptx::Operand& operand = peek_operand();
  ++next_operand_;
  return operand;
}

std::span<const ptx::Operand> Decoding::take_vector(size_t count) {
  const ptx::Operand& operand = take_operand();
  const std::span<const ptx::Operand> elements =
      operand.kind == ptx::Operand::Kind::list ? std::span(operand.elements) : std::span(&operand, 1);
  if (elements.size() != count) reject(fmt::format("expected a vector of {}", count));
  return elements;
}

Symbol Decoding::resolve(const ptx::Operand& operand, Symbol::Kind kind) {
  if (operand.kind != ptx::Operand::Kind::name || operand.value != 0) reject("expected a plain name");
  const Symbol symbol = builder_.resolve(operand.name, statement_.line);
  if (symbol.kind != kind) reject(fmt::format("'{}' cannot stand here", operand.name));
  return symbol;
}

void Decoding::add_result(RegisterIndex index, ScalarType type) {
  if (instruction.result_count == instruction.results.size()) reject("too many results");
  instruction.results[instruction.result_count++] = index;
  instruction.result_bits = std::max(instruction.result_bits, type.bits);
}

void Decoding::add_result(const ptx::Operand& operand) {
  if (operand.name == "_") {
    add_result(builder_.temporary(), kPredicate);
    return;
  }
  const Symbol symbol = resolve(operand, Symbol::Kind::reg);
  add_result(static_cast<RegisterIndex>(symbol.value), symbol.type);
}

bool Decoding::add_second_result() {
  if (!statement_.second_result) return false;
  add_result(*statement_.second_result);
  took_second_result_ = true;
  return true;
}

void Decoding::add_source(RegisterIndex index) {
  if (instruction.source_count == instruction.sources.size()) reject("too many operands");
  instruction.sources[instruction.source_count++] = index;
}

void Decoding::add_source(const ptx::Operand& operand, ScalarType type) {
  if (operand.kind != ptx::Operand::Kind::name) {
    const Bits value = literal_bits(operand, type, statement_.line);
    add_source(builder_.literal(type == kPredicate && value != 0 ? 1 : value));
    return;
  }
  if (const Symbol symbol = builder_.resolve(operand.name, statement_.line);
      symbol.kind == Symbol::Kind::variable) {
    add_source(builder_.literal(symbol.value + operand.value));
    return;
  }
  auto index = static_cast<RegisterIndex>(resolve(operand, Symbol::Kind::reg).value);
  if (operand.negated) {
    const Instruction negation{.handler = lanewise([](Form, Bits a) { return ~a; }),
                               .result_count = 1,
                               .result_bits = 1,
                               .source_count = 1,
                               .results = {builder_.temporary()},
                               .sources = {index},
                               .line = statement_.line};
    builder_.emit(negation);
    index = negation.results[0];
  }
  add_source(index);
}

void Decoding::add_operands(int source_count) {
  add_result(take_operand());
  for (int i = 0; i < source_count; ++i) add_source(take_operand(), form().type);
}

void Decoding::moves_bits_of(uint8_t count) {
  instruction.spread = Spread::rearranged;
  instruction.moved_sources = count;
}

void Decoding::finish() {
  if (!suffixes_.empty())
    reject(fmt::format("the simulator does not know the suffix .{} here", suffixes_.front()));
  if (has_operand() || (statement_.second_result && !took_second_result_)) reject("too many operands");
  instruction.vectorised = find_vectorised(statement_.name, instruction);
  builder_.emit(instruction, statement_.name);
}

}  // namespace gradplan::simulator
