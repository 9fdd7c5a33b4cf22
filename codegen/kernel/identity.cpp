// Every structure is taken apart by a structured binding, so a new field does not compile until it is either
// part of the identity or cleared in the isolated kernel.

#include "codegen/kernel/identity.h"

#include <bit>
#include <ranges>
#include <unordered_map>

namespace gradplan::codegen {
namespace {

class IdentityWriter {
 public:
  explicit IdentityWriter(const Program& program) : program_(program) {}

  std::string write(const Kernel& kernel) && {
    add(kernel);
    return std::move(bytes_);
  }

 private:
  void add_all(const auto&... parts) { (add(parts), ...); }

  /// Most numbers are small, so they take seven bits to a byte.
  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void add(T number) {
    auto rest = static_cast<uint64_t>(number) + 1;  // kNone is small too.
    for (; rest >= 0x80; rest >>= 7) bytes_.push_back(static_cast<char>(rest | 0x80));
    bytes_.push_back(static_cast<char>(rest));
  }

  void add(double number) { add(std::bit_cast<uint64_t>(number)); }

  template <std::ranges::sized_range Items>
  void add(const Items& items) {
    add(items.size());
    for (const auto& item : items) add(item);
  }

  template <class... Kinds>
  void add(const std::variant<Kinds...>& variant) {
    add(variant.index());
    std::visit([&](const auto& kind) { add(kind); }, variant);
  }

  void add(const ir::OpDef* op) { add(op != nullptr ? op->name : std::string_view()); }

  /// Each is described where it first occurs, and numbered for later.
  void add_buffer(BufferId id) {
    const auto [known, is_new] = buffers_.try_emplace(id, buffers_.size());
    add(known->second);
    const Buffer& buffer = program_.buffers[id];
    if (is_new) add_all(buffer.type.dtype, buffer.type.shape, buffer.strides, buffer.is_scratch);
  }

  void add(const Expr* expr) {
    const auto [known, is_new] = exprs_.try_emplace(expr, exprs_.size());
    add(known->second);
    if (!is_new) return;
    const auto& [kind, dtype, number, range, value, op, operands, indices, id] = *expr;
    add_all(kind, dtype, range.low, range.high, value.real, value.integer, op, operands, indices);
    kind == Expr::Kind::load ? add_buffer(number) : add(number);
  }

  void add(const Index& index) {
    const auto& [constant, terms] = index;
    add_all(constant, terms.size());
    for (const auto& [atom, coefficient] : terms) add_all(atom, coefficient);
  }

  static void add(std::monostate /*none*/) {}
  static void add(LoopNest /*nest*/) { static_assert(std::is_empty_v<LoopNest>); }
  static void add(const plan::Collective& /*collective*/) { internal_error("a collective has no code"); }
  static void add(const plan::Copy& /*copy*/) { internal_error("a copy has no code"); }

  void add(const RegisterTile& tile) {
    const auto& [vector_axis, vectors, lanes, inner, outer, terms] = tile;
    add_all(vector_axis, vectors, lanes, terms);
    for (const auto& [axis, count] : {inner, outer}) add_all(axis, count);
  }

  void add(const BlockProduct& product) {
    const auto& [rows, columns, terms, row_factor, row_warps, column_warps, slots, precision, slides] =
        product;
    for (const auto& [axes, size] : {rows, columns, terms}) add_all(axes, size);
    add_all(row_factor, row_warps, column_warps, slots, precision, slides.size());
    for (const auto& [position_axis, tap_axis, taps, step] : slides)
      add_all(position_axis, tap_axis, taps, step);
  }

  void add(const Contraction& contraction) {
    const auto& [is_convolution, tile, form, parts] = contraction;
    add(tile);
  }

  void add(const Scatter& scatter) {
    const auto& [line, destination, initial, run_length] = scatter;
    add_all(line, destination, initial, run_length);
  }

  void add(const Sort& sort) {
    const auto& [line, is_descending] = sort;
    add_all(line, is_descending);
  }

  void add(const LineAxes& line) {
    const auto& [term_axis, line_axis] = line;
    add_all(term_axis, line_axis);
  }

  void add(const Attention& attention) {
    const auto& [query, key, width, value, norm, operands, is_causal, scale, precision] = attention;
    add_all(query, key, width, value, norm, operands, is_causal, scale, precision);
  }

  void add(const LoopMark& mark) {
    const auto& [opens, trips, is_in_kernel] = mark;
    add_all(opens, trips, is_in_kernel);
  }

  void add(const PauseMark& /*mark*/) {}

  void add(const Axis& axis) {
    const auto& [extent, reduced, grid_axis] = axis;
    add_all(extent, reduced, grid_axis);
  }

  void add(const Store& store) {
    const auto& [buffer, indices, value, combine, part, is_streamed] = store;
    add_buffer(buffer);
    add_all(indices, value, combine, part, is_streamed);
  }

  void add(const Stage& stage) {
    const auto& [label, origin, axes, stores, kind, block_shape, recomputed_flops, is_weight_gradient,
                 is_glued, is_partial, repeats, generations, known_closure] = stage;
    add_all(axes, stores, kind, block_shape);
  }

  void add(const GridAxis& axis) {
    const auto& [extent, tile, step] = axis;
    add_all(extent, tile, step);
  }

  void add(const Kernel& kernel) {
    const auto& [grid, stages, looped_stages, threads, parts, library, finish, tilings] = kernel;
    add_all(grid, stages, looped_stages, threads, parts);
  }

  const Program& program_;
  std::string bytes_;
  std::unordered_map<BufferId, size_t> buffers_;
  std::unordered_map<const Expr*, size_t> exprs_{{nullptr, 0}};
};

Stage isolated(const Stage& source, Substitution& copy) {
  Stage stage{
      .axes = source.axes, .stores = source.stores, .kind = source.kind, .block_shape = source.block_shape};
  stage.substitute(copy);
  for (Store& store : stage.stores) store.buffer = copy.foreign_buffer(store.buffer);
  if (auto* contraction = stage.as<Contraction>()) *contraction = {.tile = contraction->tile};
  return stage;
}

Kernel isolated(const Kernel& source, Substitution& copy) {
  Kernel kernel{.grid = source.grid, .looped_stages = source.looped_stages, .threads = source.threads};
  for (const Stage& stage : source.stages) kernel.stages.push_back(isolated(stage, copy));
  for (const Kernel& part : source.parts) kernel.parts.push_back(isolated(part, copy));
  return kernel;
}

}  // namespace

IsolatedKernel::IsolatedKernel(const Program& source_program, const Kernel& source) {
  std::unordered_map<BufferId, BufferId> numbers;
  Substitution copy(program.pool);
  copy.foreign_buffer = [&](BufferId id) {
    const auto [known, is_new] = numbers.try_emplace(id, std::ssize(program.buffers));
    const Buffer& buffer = source_program.buffers[id];
    if (is_new)
      program.add_buffer({.type = buffer.type, .strides = buffer.strides, .is_scratch = buffer.is_scratch});
    return known->second;
  };
  kernel = isolated(source, copy);
}

std::string code_identity(const Program& program, const Kernel& kernel) {
  return IdentityWriter(program).write(kernel);
}

}  // namespace gradplan::codegen
