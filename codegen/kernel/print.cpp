#include "codegen/kernel/print.h"

#include <algorithm>
#include <map>

#include "ir/attention.h"
#include "ir/text/lexer.h"

namespace gradplan::codegen {
namespace {

using Kind = Expr::Kind;

std::string joined(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "" : ", ") + item;
  return text;
}

std::string_view role_of(plan::Access access) {
  return access == plan::Access::read ? "read" : access == plan::Access::write ? "write" : "update";
}

std::string grid_of(const Kernel& kernel) {
  std::vector<std::string> grid;
  grid.reserve(kernel.grid.size());
  for (const GridAxis& axis : kernel.grid) {
    grid.push_back(fmt::format("g{}: {} by {}{}", grid.size(), axis.extent, axis.tile,
                               axis.step < axis.tile ? fmt::format(" step {}", axis.step) : ""));
  }
  return fmt::format(" grid({})", joined(grid));
}

/// How a block divides a stage that has a block shape.
std::string block_of(const Stage& stage) {
  const auto side = [&](const ir::Ints& axes) {
    std::vector<std::string> parts;
    for (const int64_t axis : axes) parts.push_back(fmt::format("{} of i{}", stage.block_shape[axis], axis));
    return joined(parts);
  };
  if (const auto* attention = stage.as<Attention>()) {
    return fmt::format(
        " {} block({})", to_string(attention->precision),
        side({attention->query_axis, attention->key_axis, attention->width_axis, attention->value_axis}));
  }
  const BlockProduct* product = stage.block_product();
  if (product == nullptr) return "";
  ir::Ints taps;
  for (const BlockProduct::Slide& slide : product->slides) taps.push_back(slide.tap_axis);
  return fmt::format(" {} block({}x{}x{}) warps({}x{}) slots({}) rows({}) columns({}) terms({}){}",
                     to_string(product->precision), product->rows.size, product->columns.size,
                     product->terms.size, product->row_warps, product->column_warps, product->slots,
                     side(product->rows.axes), side(product->columns.axes), side(product->terms.axes),
                     taps.empty() ? "" : fmt::format(" window({})", side(taps)));
}

std::string describe(const plan::LibraryProduct& product) {
  return fmt::format("product {} x {}x{}x{}{}{}", product.batch, product.m, product.n, product.k,
                     product.bias != kNone ? " with bias" : "",
                     product.addend != kNone ? " with addend" : "");
}

std::string describe(const plan::LibraryConvolution& convolution) {
  constexpr std::array kNames{"input gradient", "weight gradient", "convolution"};
  return fmt::format("{} of {} by {}", kNames.at(static_cast<size_t>(convolution.result)),
                     to_string(convolution.image.shape), to_string(convolution.weight.shape));
}

class KernelPrinter {
 public:
  explicit KernelPrinter(const Program& program) : program_(program) {}

  std::string print(const Kernel& kernel, const std::string& name) {
    if (kernel.is_transfer()) return print_transfer(kernel);
    out_ = fmt::format("kernel {}{}{} {{\n", name, kernel.parts.empty() ? grid_of(kernel) : "",
                       kernel.threads > 0 ? fmt::format(" threads({})", kernel.threads) : "");
    if (kernel.library) {
      out_ +=
          fmt::format("  library {}{}, or else:\n",
                      std::visit([](const auto& own) { return describe(own); }, kernel.library->operation),
                      kernel.finish.empty() ? "" : " and a finish");
    }
    for (const Kernel& other : kernel.tilings) {
      const BlockProduct& product = *other.stages[0].block_product();
      out_ += fmt::format("  or in tiles of {}x{}x{}\n", product.rows.size, product.columns.size,
                          product.terms.size);
    }
    for (const plan::Argument& argument : launch_arguments(program_, kernel))
      declare(role_of(argument.access), argument.buffer);
    for (const auto& entry : scratch_layout(program_, kernel).offsets) declare("scratch", entry.first);
    if (kernel.parts.empty()) print_stages(kernel, "  ");
    for (const Kernel& part : kernel.parts) {
      out_ += fmt::format("  part{} {{\n", grid_of(part));
      print_stages(part, "    ");
      out_ += "  }\n";
    }
    return out_ + "}\n";
  }

 private:
  std::string print_transfer(const Kernel& kernel) {
    out_ = kernel.stages[0].label + " {\n";
    for (const plan::Argument& argument : arguments(program_, kernel))
      declare(role_of(argument.access), argument.buffer);
    return out_ + "}\n";
  }

  void print_stages(const Kernel& kernel, std::string indent) {
    const auto open = [&](const std::string& loop) {
      out_ += fmt::format("{}{} {{\n", indent, loop);
      indent += "  ";
    };
    const auto close = [&] {
      indent.resize(indent.size() - 2);
      out_ += indent + "}\n";
    };
    if (kernel.looped_stages > 0) open("for each step");
    for (int64_t i = 0; i < std::ssize(kernel.stages); ++i) {
      const auto* mark = kernel.stages[i].as<LoopMark>();
      if (!mark) print(kernel.stages[i], indent);
      if (mark && mark->opens) open(fmt::format("repeat {} times", mark->trips));
      if (mark ? !mark->opens : i + 1 == kernel.looped_stages) close();
    }
  }

  void declare(std::string_view role, BufferId id) {
    const Buffer& buffer = program_.buffers[id];
    if (!names_.contains(id)) {
      const std::string hint = ir::is_plain_name(buffer.name) ? buffer.name : ir::quote(buffer.name);
      const int64_t repeats = name_counts_[hint]++;
      names_[id] = repeats == 0 ? hint : fmt::format("{}'{}", hint, repeats);
    }
    const bool row_major = buffer.strides == row_major_strides(buffer.type.shape);
    out_ += fmt::format("  {} {}: {}{}\n", role, names_[id], to_string(buffer.type),
                        row_major ? "" : " strides" + to_string(buffer.strides));
  }

  void print(const Stage& stage, const std::string& indent) {
    std::vector<std::string> axes;
    axes.reserve(stage.axes.size());
    for (const Axis& axis : stage.axes) {
      axes.push_back(fmt::format(
          "{}i{}: {}", axis.reduced ? "reduce " : "", axes.size(),
          axis.grid_axis == kNone ? std::to_string(axis.extent) : fmt::format("g{}", axis.grid_axis)));
    }
    const bool reduces = std::ranges::any_of(stage.axes, &Axis::reduced);
    out_ += fmt::format("{}{}({})", indent,
                        stage.is<Contraction>() ? "contract"
                        : stage.is<Attention>() ? "attend"
                        : stage.is<Scatter>()   ? "scatter"
                        : stage.is<Sort>()      ? "sort"
                        : reduces               ? "reduce"
                                                : "map",
                        joined(axes));
    if (stage.register_tile() != nullptr) {
      const RegisterTile& tile = *stage.register_tile();
      std::vector<std::string> parts;
      for (const RegisterTile::Rows& rows : {tile.outer, tile.inner}) {
        if (rows.axis != kNone) parts.push_back(fmt::format("{} of i{}", rows.count, rows.axis));
      }
      parts.push_back(fmt::format("{} vectors of i{}", tile.vectors, tile.vector_axis));
      out_ += fmt::format(" registers({})", joined(parts));
    }
    out_ += block_of(stage);
    const std::string place = ir::quote(to_string(stage.origin));
    out_ += fmt::format(" {{  // {}\n", place.substr(1, place.size() - 2));

    values_.clear();
    for (const Expr* expr : stage.exprs()) {
      if (expr->kind != Kind::load && expr->kind != Kind::apply && expr->kind != Kind::index &&
          expr->kind != Kind::in_range)
        continue;
      const std::string definition = define(expr);
      values_.emplace(expr, fmt::format("%{}", values_.size()));
      out_ += fmt::format("{}  {} = {}\n", indent, values_[expr], definition);
    }
    for (const Store& store : stage.stores) {
      out_ +=
          fmt::format("{}  {} = {}\n", indent, element(store.buffer, store.indices),
                      stage.is<Attention>() ? attended(store, *stage.as<Attention>()) : stored(store, stage));
    }
    out_ += indent + "}\n";
  }

  std::string attended(const Store& store, const Attention& attention) {
    std::vector<std::string> operands;
    operands.reserve(attention.operands.size());
    for (const Expr* operand : attention.operands)
      operands.push_back(operand != nullptr ? spell(operand) : "-");
    return fmt::format("{}{} of {} scaled by {}", attention.is_causal ? "causal " : "",
                       ir::to_string(store.part), joined(operands),
                       ir::to_string(ir::Attribute(attention.scale)));
  }

  std::string stored(const Store& store, const Stage& stage) {
    const std::string value = spell(store.value);
    if (const auto* sort = stage.as<Sort>()) {
      if (&store != stage.stores.data()) return "room to sort in";
      return fmt::format("i{} ranked i{} by {} {}", sort->line.term_axis, sort->line.line_axis,
                         sort->is_descending ? "descending" : "ascending", value);
    }
    if (const auto* scatter = stage.as<Scatter>()) {
      if (scatter->run_length != nullptr) {
        return fmt::format("{}, then {} {} for each i{} < {}", spell(scatter->initial), store.combine->name,
                           value, scatter->line.term_axis, spell(scatter->run_length));
      }
      return fmt::format("{}, then {} {} for each i{} with {} == i{}", spell(scatter->initial),
                         store.combine != nullptr ? store.combine->name : "set", value,
                         scatter->line.term_axis, spell(scatter->destination), scatter->line.line_axis);
    }
    if (store.is_streamed) return value + " past the cache";
    return store.combine != nullptr ? fmt::format("reduce {} {}", store.combine->name, value) : value;
  }

  std::string define(const Expr* expr) {
    if (expr->kind == Kind::index)
      return fmt::format("{}({})", to_string(expr->dtype), spell(expr->indices[0]));
    if (expr->kind == Kind::in_range)
      return fmt::format("0 <= {} < {}", spell(expr->indices[0]), expr->number);
    if (expr->kind == Kind::load) {
      return element(expr->number, expr->indices) +
             (expr->guard() != nullptr ? " if " + spell(expr->guard()) : "");
    }
    std::vector<std::string> operands;
    operands.reserve(expr->operands.size());
    for (const Expr* operand : expr->operands) operands.push_back(spell(operand));
    return fmt::format("{} {} : {}", expr->op->name, joined(operands), to_string(expr->dtype));
  }

  std::string element(BufferId buffer, const Indices& indices) {
    std::vector<std::string> parts;
    for (const Index& index : indices) parts.push_back(spell(index));
    return fmt::format("{}[{}]", names_.at(buffer), joined(parts));
  }

  std::string spell(const Expr* expr) {
    switch (expr->kind) {
      case Kind::axis: return fmt::format("i{}", expr->number);
      case Kind::origin: return fmt::format("g{}", expr->number);
      case Kind::quotient: return fmt::format("div({}, {})", spell(expr->indices[0]), expr->number);
      case Kind::remainder: return fmt::format("mod({}, {})", spell(expr->indices[0]), expr->number);
      case Kind::bounded: return spell(expr->operands[0]);
      case Kind::constant:
        return is_float(expr->dtype) ? ir::to_string(ir::Attribute(expr->value.real))
                                     : std::to_string(expr->value.integer);
      default: return values_.at(expr);
    }
  }

  std::string spell(const Index& index) {
    std::string text;
    const auto append = [&](int64_t number, const std::string& atom) {
      text += text.empty() ? (number < 0 ? "-" : "") : (number < 0 ? " - " : " + ");
      if (atom.empty() || std::abs(number) != 1)
        text += std::to_string(std::abs(number)) + (atom.empty() ? "" : "*");
      text += atom;
    };
    for (const auto& [atom, coefficient] : index.terms) append(coefficient, spell(atom));
    if (index.constant != 0 || text.empty()) append(index.constant, "");
    return text;
  }

  const Program& program_;
  std::string out_;
  std::map<BufferId, std::string> names_;
  std::map<std::string, int64_t> name_counts_;
  std::map<const Expr*, std::string> values_;
};

}  // namespace

std::string print(const Program& program, const Kernel& kernel, const std::string& name) {
  return KernelPrinter(program).print(kernel, name);
}

}  // namespace gradplan::codegen
