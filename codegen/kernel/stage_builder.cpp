#include "codegen/kernel/stage_builder.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "codegen/kernel/attention_stage.h"
#include "codegen/kernel/convolution_form.h"
#include "codegen/kernel/mix.h"
#include "ir/axes.h"
#include "ir/indexing.h"
#include "passes/fusion/bound_operands.h"

namespace gradplan::codegen {
namespace {

using ir::Ints;
using ir::Op;
using ir::Value;

/// The sizes of the axes that a reduction or contraction sums over.
Shape reduced_shape(const Op& op) {
  if (op.is(ir::kWindowSum) || op.is(ir::kResample)) return {passes::reduction_terms(op)};
  if (op.def->kind == ir::OpKind::reduction)
    return ir::pick(op.operands[0].shape(), op.attributes.ints("axes"));
  if (op.is(ir::kDot)) {
    const ir::DotEquation equation = ir::dot_equation(op);
    Shape shape;
    for (size_t i = 0; i < equation.lhs.size(); ++i) {
      if (!ir::contains(equation.result, equation.lhs[i])) shape.push_back(op.operands[0].shape()[i]);
    }
    return shape;
  }
  // One channel or batch axis, then the spatial axes of the second operand.
  Shape shape = op.operands[1].shape();
  if (op.is(ir::kConvInputGrad)) shape[0] /= op.attributes.integer("groups");
  shape.erase(shape.begin() + (op.is(ir::kConv) ? 0 : 1));
  return shape;
}

BufferId add_constant(LoweringContext& context, std::string name, const TensorType& type,
                      const Location& origin, std::span<const std::byte> bytes) {
  const BufferId id = context.program.add_temporary(std::move(name), type, origin);
  std::vector<std::byte>& constants = context.constants;
  constants.resize(round_up(std::ssize(constants), plan::kMaxAlignment));
  context.program.buffers[id].space = plan::Space::constant;
  context.program.buffers[id].slot = std::ssize(constants);
  constants.insert(constants.end(), bytes.begin(), bytes.end());
  return id;
}

/// Turns tensor ops into the scalar expression for one element. A guard is false at points whose result will
/// be thrown away, such as padding; indices may be out of range only there.
class ElementBuilder {
 public:
  explicit ElementBuilder(LoweringContext& context)
      : context_(context), program_(context.program), pool_(context.program.pool) {}

  const Expr* element(Value value, const Indices& at, const Expr* guard) {
    if (const auto stored = context_.buffers.find(value); stored != context_.buffers.end()) {
      return load(stored->second, at, guard);
    }
    for (const Known& known : known_[value]) {
      if (known.guard == guard && known.at == at) return known.expr;
    }
    const Expr* expr = compute(value.op(), at, guard);
    known_[value].push_back({at, guard, expr});
    return expr;
  }

  /// One of the terms that a reduction or contraction combines.
  const Expr* term(const Op& op, const Indices& at, const Indices& reduced, const Expr* guard) {
    if (op.is(ir::kDot)) return dot_term(op, at, reduced);
    if (op.def->kind == ir::OpKind::contraction) return convolution_term(op, at, reduced);
    if (op.is(ir::kWindowSum)) return window_sum_term(op, at, reduced[0], guard);
    if (op.is(ir::kResample)) return resample_term(op, at, reduced[0], guard);
    Indices from = at;
    const Ints& axes = op.attributes.ints("axes");
    for (size_t i = 0; i < axes.size(); ++i) from.insert(from.begin() + axes[i], reduced[i]);
    return element(op.operands[0], from, guard);
  }

  /// The element of an integer tensor, as an i64.
  const Expr* position(Value index, const Indices& at, const Expr* guard) {
    return converted(element(index, at, guard), DType::i64);
  }

 private:
  struct Known {
    Indices at;
    const Expr* guard;
    const Expr* expr;
  };

  const Expr* both(const Expr* a, const Expr* b) { return pool_.apply(ir::kAnd, DType::boolean, {a, b}); }
  const Expr* product(const Expr* a, const Expr* b) { return pool_.apply(ir::kMul, a->dtype, {a, b}); }

  const Expr* converted(const Expr* x, DType dtype) {
    return x->dtype == dtype ? x : pool_.apply(ir::kConvert, dtype, {x});
  }

  const Expr* load(BufferId buffer, const Indices& at, const Expr* guard) {
    const Shape& shape = program_.buffers[buffer].type.shape;
    const bool saves_traffic = element_count(shape) >= context_.traits.min_skipped_elements;
    const bool safe = !saves_traffic && std::ranges::equal(at, shape, [](const Index& i, int64_t size) {
      return i.range().within(size);
    });
    if (const auto row = context_.rows.find(buffer); row != context_.rows.end())
      return program_.load(row->second.whole, row->second.place_of(at), safe ? nullptr : guard);
    return program_.load(buffer, at, safe ? nullptr : guard);
  }

  /// The operand's element where `condition` holds, and `otherwise` elsewhere.
  const Expr* element_if(const Expr* condition, Value value, const Indices& at, const Expr* guard,
                         const Expr* otherwise) {
    if (condition == pool_.truth(false)) return otherwise;
    const Expr* inner_guard = both(guard, condition);
    const Expr* inside = element(value, at, inner_guard);
    const bool already_zero = inside->kind == Expr::Kind::load && inside->guard() == inner_guard;
    if (already_zero && otherwise == pool_.zero(value.dtype())) return inside;
    return pool_.apply(ir::kSelect, value.dtype(), {condition, inside, otherwise});
  }

  const Expr* compute(const Op& op, const Indices& at, const Expr* guard) {
    const DType dtype = op.type().dtype;
    if (const auto value = ir::constant_value(op.result())) return pool_.constant(dtype, *value);
    if (op.is(ir::kIota)) return pool_.index(at[op.attributes.integer("axis")], dtype);
    if (op.is(ir::kPad)) return pad(op, at, guard);
    if (op.is(ir::kConcat)) return concat(op, at, guard);
    if (op.is(ir::kGather)) return gather(op, at, guard);
    if (op.def->kind == ir::OpKind::movement) return element(op.operands[0], source_of(op, at), guard);
    if (op.def->kind == ir::OpKind::elementwise) {
      std::vector<const Expr*> operands;
      for (const Value operand : op.operands) operands.push_back(element(operand, at, guard));
      return pool_.apply(*op.def, dtype, std::move(operands));
    }
    internal_check(op.def->kind == ir::OpKind::reduction, "{} cannot be fused into its user", op.def->name);
    const Expr* total = nullptr;
    ir::for_each_index(reduced_shape(op), [&](const Ints& position) {
      const Expr* next = term(op, at, Indices(position.begin(), position.end()), guard);
      total = total != nullptr ? pool_.apply(ir::combiner_of(*op.def), dtype, {total, next}) : next;
    });
    return total;
  }

  Indices source_of(const Op& op, Indices at) {
    const ir::Attributes& given = op.attributes;
    if (op.is(ir::kBroadcast)) return ir::pick(at, given.ints("axes"));
    if (op.is(ir::kTranspose)) return ir::pick(at, ir::inverse_permutation(given.ints("permutation")));
    if (op.is(ir::kReshape)) return reshaped(at, op.type().shape, op.operands[0].shape());
    if (op.is(ir::kSlice)) {
      for (size_t i = 0; i < at.size(); ++i) at[i] = at[i] * given.ints("step")[i] + given.ints("start")[i];
      return at;
    }
    internal_check(op.is(ir::kWindow), "no index rule for {}", op.def->name);
    Index& position = at[given.integer("axis")];
    position = position * given.integer("stride") + at.back() * given.integer("dilation");
    at.pop_back();
    return at;
  }

  /// Works on each smallest run of axes that holds the same elements in both shapes.
  Indices reshaped(const Indices& at, const Shape& shape, const Shape& source_shape) {
    Indices source(source_shape.size());
    size_t next = 0;
    for (size_t begin = 0, end = 0; begin < source_shape.size(); begin = end) {
      int64_t wanted = source_shape[end++];
      Index position;
      for (int64_t covered = 1; covered != wanted;) {
        if (covered > wanted) {
          wanted *= source_shape[end++];
        } else {
          if (shape[next] > 1) position = position * shape[next] + at[next];
          covered *= shape[next++];
        }
      }
      for (size_t axis = end - 1; axis > begin; --axis) {
        source[axis] = pool_.remainder(position, source_shape[axis]);
        position = pool_.quotient(position, source_shape[axis]);
      }
      source[begin] = position;
    }
    return source;
  }

  const Expr* pad(const Op& op, Indices at, const Expr* guard) {
    const Value x = op.operands[0];
    const Expr* inside = pool_.truth(true);
    for (size_t i = 0; i < at.size(); ++i) {
      if (op.type().shape[i] == x.shape()[i]) continue;
      const Index position = at[i] - op.attributes.ints("low")[i];
      const int64_t step = op.attributes.ints("interior")[i] + 1;
      at[i] = pool_.quotient(position, step);
      inside = both(inside, pool_.in_range(at[i], x.shape()[i]));
      inside = both(inside, pool_.in_range(pool_.remainder(position, step), 1));
    }
    const Expr* padding = pool_.constant(x.dtype(), ir::make_scalar(x.dtype(), op.attributes.real("value")));
    return element_if(inside, x, at, guard, padding);
  }

  const Expr* concat(const Op& op, Indices at, const Expr* guard) {
    const int64_t axis = op.attributes.integer("axis");
    const Expr* chosen = pool_.zero(op.type().dtype);
    for (const Value part : op.operands) {
      Indices within = at;
      if (part.shape()[axis] == 1) within[axis] = 0;
      chosen = element_if(pool_.in_range(at[axis], part.shape()[axis]), part, within, guard, chosen);
      at[axis] = at[axis] - part.shape()[axis];
    }
    return chosen;
  }

  /// A bad index reads position 0 and drops it, so the loads need no mask.
  const Expr* gather(const Op& op, Indices at, const Expr* guard) {
    const Value x = op.operands[0];
    const int64_t axis = op.attributes.integer("axis");
    const int64_t size = x.shape()[axis];
    const DType narrow = ir::position_type(size);
    const Expr* index = element(op.operands[1], at, guard);
    if (index->dtype != DType::i64) index = converted(index, narrow);
    const auto compare = [&](const ir::OpDef& def, const Expr* a, const Expr* b) {
      return pool_.apply(def, DType::boolean, {a, b});
    };
    const Expr* not_negative = compare(ir::kLe, pool_.zero(index->dtype), index);
    const Expr* valid =
        both(not_negative, compare(ir::kLt, index, pool_.constant(index->dtype, {.integer = size})));
    const Expr* zero = pool_.zero(narrow);
    at[axis] = pool_.bounded(pool_.apply(ir::kSelect, narrow, {valid, converted(index, narrow), zero}),
                             {0, size - 1});
    const Expr* found = element(x, at, guard);
    return pool_.apply(ir::kSelect, x.dtype(), {valid, found, pool_.zero(x.dtype())});
  }

  const Expr* window_sum_term(const Op& op, Indices at, const Index& count, const Expr* guard) {
    const Value windows = op.operands[0];
    const int64_t axis = op.attributes.integer("axis");
    const int64_t stride = op.attributes.integer("stride");
    const int64_t dilation = op.attributes.integer("dilation");
    const Expr* covers = nullptr;
    if (dilation == 1) {
      // Only every stride-th tap can reach a position.
      at.push_back(pool_.remainder(at[axis], stride) + count * stride);
      at[axis] = pool_.quotient(at[axis], stride) - count;
      covers = pool_.in_range(at.back(), windows.shape().back());
    } else {
      const Index start = at[axis] - count * dilation;
      at.push_back(count);
      at[axis] = pool_.quotient(start, stride);
      covers = pool_.in_range(pool_.remainder(start, stride), 1);
    }
    covers = both(covers, pool_.in_range(at[axis], windows.shape()[axis]));
    return element_if(covers, windows, at, guard, pool_.zero(windows.dtype()));
  }

  template <class T>
  BufferId add_table(const Op& op, const char* name, DType dtype, const std::vector<T>& entries) {
    const int64_t terms = passes::reduction_terms(op);
    return add_constant(context_, name, {dtype, {std::ssize(entries) / terms, terms}}, op.location,
                        std::as_bytes(std::span(entries)));
  }

  /// The indices and weights, with every row as long as the longest. The index -1 pads a short one.
  std::pair<BufferId, BufferId> tables_of(const Op& op) {
    if (const auto found = tables_.find(&op); found != tables_.end()) return found->second;
    const Ints& starts = op.attributes.ints("starts");
    const int64_t terms = passes::reduction_terms(op);
    user_check(op.operands[0].shape()[op.attributes.integer("axis")] <= INT32_MAX, op.location,
               "resample: the axis is too long");
    std::vector<int32_t> indices((starts.size() - 1) * terms, -1);
    std::vector<double> weights(indices.size());
    for (size_t row = 0; row + 1 < starts.size(); ++row) {
      for (int64_t entry = starts[row]; entry < starts[row + 1]; ++entry) {
        indices[row * terms + entry - starts[row]] =
            static_cast<int32_t>(op.attributes.ints("indices")[entry]);
        weights[row * terms + entry - starts[row]] = op.attributes.reals("weights")[entry];
      }
    }
    const DType dtype = op.type().dtype;
    const BufferId index_table = add_table(op, "resample.indices", DType::i32, indices);
    return tables_[&op] = {index_table, dtype == DType::f64
                                            ? add_table(op, "resample.weights", dtype, weights)
                                            : add_table(op, "resample.weights", dtype,
                                                        std::vector<float>(weights.begin(), weights.end()))};
  }

  const Expr* resample_term(const Op& op, Indices at, const Index& entry, const Expr* guard) {
    const Value x = op.operands[0];
    const int64_t axis = op.attributes.integer("axis");
    const auto [indices, weights] = tables_of(op);
    const bool padded = std::ssize(op.attributes.ints("indices")) < program_.buffers[indices].type.elements();
    const Indices cell{at[axis], entry};
    at[axis] = pool_.bounded(load(indices, cell, guard), {padded ? -1 : 0, x.shape()[axis] - 1});
    const Expr* sample =
        element_if(pool_.in_range(at[axis], x.shape()[axis]), x, at, guard, pool_.zero(x.dtype()));
    return product(sample, load(weights, cell, guard));
  }

  const Expr* dot_term(const Op& op, Indices at, const Indices& reduced) {
    const ir::DotEquation equation = ir::dot_equation(op);
    std::string letters = equation.result;
    for (const char letter : equation.lhs) {
      if (!ir::contains(letters, letter)) letters += letter;
    }
    at.insert(at.end(), reduced.begin(), reduced.end());
    const auto operand = [&](size_t side, const std::string& own) {
      Indices from;
      for (const char letter : own) from.push_back(at[letters.find(letter)]);
      return element(op.operands[side], from, pool_.truth(true));
    };
    const Expr* left = operand(0, equation.lhs);
    return product(left, operand(1, equation.rhs));
  }

  const Expr* convolution_term(const Op& op, const Indices& at, const Indices& reduced) {
    const ir::ConvGeometry geometry = ir::conv_geometry(op);
    const Shape& weight_shape = op.is(ir::kConvWeightGrad) ? op.type().shape : op.operands[1].shape();
    const int64_t outputs = weight_shape[0] / geometry.groups;
    const int64_t inputs = weight_shape[1];
    // The first operand is always the image that is read through a window.
    Indices image;
    Indices other;
    if (op.is(ir::kConv)) {
      image = {at[0], pool_.quotient(at[1], outputs) * inputs + reduced[0]};
      other = {at[1], reduced[0]};
    } else if (op.is(ir::kConvInputGrad)) {
      image = {at[0], pool_.quotient(at[1], inputs) * outputs + reduced[0]};
      other = {image[1], pool_.remainder(at[1], inputs)};
    } else {
      image = {reduced[0], pool_.quotient(at[0], outputs) * inputs + at[1]};
      other = {reduced[0], at[0]};
    }
    const Expr* inside = pool_.truth(true);
    for (size_t i = 0; i < geometry.stride.size(); ++i) {
      const Index& position = op.is(ir::kConvWeightGrad) ? reduced[1 + i] : at[2 + i];
      const Index& tap = op.is(ir::kConvWeightGrad) ? at[2 + i] : reduced[1 + i];
      const Index shift = tap * geometry.dilation[i] - geometry.padding[i];
      internal_check(!op.is(ir::kConvInputGrad) || geometry.stride[i] == 1,
                     "a strided input gradient was not lowered");
      image.push_back(op.is(ir::kConvInputGrad) ? position - shift : position * geometry.stride[i] + shift);
      other.push_back(reduced[1 + i]);
      inside = both(inside, pool_.in_range(image.back(), op.operands[0].shape()[2 + i]));
    }
    const Expr* left = element(op.operands[0], image, inside);
    return product(left, element(op.operands[1], other, pool_.truth(true)));
  }

  LoweringContext& context_;
  Program& program_;
  ExprPool& pool_;
  ir::ValueMap<std::vector<Known>> known_;
  std::map<const Op*, std::pair<BufferId, BufferId>> tables_;
};

/// An axis, and the extent of its inner part, whose split would remove a division from the stage.
std::optional<std::pair<int64_t, int64_t>> find_split(Program& program, const Stage& stage) {
  ExprList atoms;
  for (const Expr* expr : stage.exprs()) {
    if (expr->kind == Expr::Kind::load) atoms.add(program.address(expr));
    if (expr->kind == Expr::Kind::index || expr->kind == Expr::Kind::in_range) atoms.add(expr->indices[0]);
  }
  for (const Expr* division : atoms.exprs()) {
    if (division->kind != Expr::Kind::quotient && division->kind != Expr::Kind::remainder) continue;
    for (const auto& [atom, coefficient] : division->indices[0].terms) {
      if (atom->kind != Expr::Kind::axis) continue;
      const int64_t inner = division->number / std::gcd(division->number, coefficient);
      const int64_t extent = stage.axes[atom->number].extent;
      if (inner > 1 && inner < extent && extent % inner == 0) return std::pair(atom->number, inner);
    }
  }
  return std::nullopt;
}

Stage build_scatter_or_sort(LoweringContext& context, const Op& op, BufferId target) {
  Program& program = context.program;
  const bool sorts = op.is(ir::kArgsort);
  const int64_t axis = op.attributes.integer("axis");
  Stage stage{.label = std::string(op.def->name), .origin = program.buffers[target].origin};
  LineAxes line;
  // These two axes stay even if they have one position.
  const auto add_own_axis = [&](int64_t& number, Axis own) {
    number = std::ssize(stage.axes);
    stage.axes.push_back(own);
    return program.pool.axis(number, own.extent);
  };
  Store store{.buffer = target};
  for (int64_t i = 0; i < op.type().rank(); ++i) {
    const int64_t size = op.type().shape[i];
    store.indices.push_back(i == axis ? add_own_axis(line.line_axis, {size, sorts})
                                      : program.add_axis(stage, {size}));
  }
  const Value terms = op.operands.back();
  Indices at = store.indices;
  at[axis] = add_own_axis(line.term_axis, {terms.shape()[axis], true});

  ElementBuilder builder(context);
  const Expr* always = program.pool.truth(true);
  store.value = builder.element(terms, at, always);
  if (sorts) {
    stage.kind = Sort{line, op.attributes.integer("descending") != 0};
  } else {
    store.combine = ir::scatter_combiner(op);
    const Expr* initial = builder.element(op.operands[0], store.indices, always);
    stage.kind = Scatter{line, builder.position(op.operands[1], at, always), initial};
  }
  stage.stores.push_back(std::move(store));
  return stage;
}

/// Each point makes a whole block of results from a block of operands.
Stage build_mix(LoweringContext& context, const Op& op, BufferId target) {
  Program& program = context.program;
  const Ints& mixed = op.attributes.ints("axes");
  Stage stage{.label = mixed.empty() ? "copy" : "mix", .origin = program.buffers[target].origin};
  Indices at;
  for (int64_t axis = 0; axis < op.type().rank(); ++axis)
    at.push_back(ir::contains(mixed, axis) ? Index() : program.add_axis(stage, {op.type().shape[axis]}));
  const auto within_block = [&](const Ints& position) {
    for (size_t i = 0; i < mixed.size(); ++i) at[mixed[i]] = position[i];
    return at;
  };
  ElementBuilder builder(context);
  Shape shape = ir::pick(op.operands[0].shape(), mixed);
  std::vector<const Expr*> block;
  ir::for_each_index(shape, [&](const Ints& position) {
    block.push_back(builder.element(op.operands[0], within_block(position), program.pool.truth(true)));
  });
  for (int64_t axis = std::ssize(mixed) - 1; axis >= 0; --axis)
    mix_along(program.pool, ir::matrix_of(op), axis, shape, block);
  ir::for_each_index(shape, [&](const Ints& position) {
    stage.stores.push_back({target, within_block(position), block[stage.stores.size()]});
  });
  while (const auto split = find_split(program, stage))
    split_axis(program, stage, split->first, split->second);
  return stage;
}

/// Each point stores an element of every block of `length` along the axis.
Stage build_concat(LoweringContext& context, const Op& op, int64_t length, BufferId target) {
  Program& program = context.program;
  const int64_t axis = op.attributes.integer("axis");
  Stage stage{.label = "concat", .origin = program.buffers[target].origin};
  Indices to;
  for (int64_t i = 0; i < op.type().rank(); ++i)
    to.push_back(program.add_axis(stage, {i == axis ? length : op.type().shape[i]}));
  const Indices first = to;
  ElementBuilder builder(context);
  for (const Value part : op.operands) {
    Indices from = first;
    for (int64_t done = 0; done < part.shape()[axis]; done += length) {
      stage.stores.push_back({target, to, builder.element(part, from, program.pool.truth(true))});
      from[axis] = from[axis] + length;
      to[axis] = to[axis] + length;
    }
  }
  while (const auto split = find_split(program, stage))
    split_axis(program, stage, split->first, split->second);
  return stage;
}

std::shared_ptr<const ConvolutionForm> form_of(LoweringContext& context, const Op& op) {
  ExprPool& pool = context.program.pool;
  ConvolutionForm form{
      op.def, ir::conv_geometry(op), {op.operands[0].shape(), op.operands[1].shape(), op.type().shape}};
  for (size_t i = 0; i < 2; ++i) {
    Indices at;
    for (const int64_t size : form.shapes.at(i))
      at.push_back(size > 1 ? pool.axis(std::ssize(at), size) : Index());
    form.elements.at(i) = ElementBuilder(context).element(op.operands[i], at, pool.truth(true));
  }
  return std::make_shared<const ConvolutionForm>(std::move(form));
}

}  // namespace

BufferId add_tensor(LoweringContext& context, const Op& tensor) {
  const TensorType& type = tensor.type();
  const int64_t size = byte_size(type.dtype);
  std::vector<std::byte> bytes(type.bytes());
  std::byte* next = bytes.data();
  for (const ir::Scalar& element : tensor.def->evaluate(tensor, {}).elements) {
    const auto single = static_cast<float>(element.real);
    // Every target is little-endian, so a narrow integer is the start of a wide one.
    const void* source = &element.integer;
    if (type.dtype == DType::f32) source = &single;
    if (type.dtype == DType::f64) source = &element.real;
    next = std::copy_n(static_cast<const std::byte*>(source), size, next);
  }
  const std::string& name = tensor.result()->name;
  return add_constant(context, name.empty() ? "tensor" : name, type, tensor.location, bytes);
}

Stage build_stage(LoweringContext& context, Value value, BufferId target) {
  Program& program = context.program;
  const Op& op = value.op();
  const bool is_copy = context.buffers.contains(value);
  if (!is_copy && op.is(ir::kMix)) return build_mix(context, op, target);
  if (!is_copy && op.is(ir::kConcat)) {
    if (const auto length = passes::placed_block_length(op, context.traits))
      return build_concat(context, op, *length, target);
  }
  if (!is_copy && passes::is_walk(op)) return build_scatter_or_sort(context, op, target);
  if (!is_copy && op.is(ir::kAttentionPart)) {
    ElementBuilder builder(context);
    return build_attention(program, op, target, [&](Value x, const Indices& at) {
      return builder.element(x, at, program.pool.truth(true));
    });
  }
  const bool contracts = !is_copy && op.def->kind == ir::OpKind::contraction;
  const bool reduces = !is_copy && op.def->kind == ir::OpKind::reduction &&
                       passes::reduction_terms(op) > passes::kMaxUnrolledTerms;

  Stage stage{.label = is_copy ? "copy" : std::string(op.def->name),
              .origin = program.buffers[target].origin};
  Store store{.buffer = target};
  for (const int64_t size : value.shape()) store.indices.push_back(program.add_axis(stage, {size}));
  ElementBuilder builder(context);
  if (contracts || reduces) {
    Indices reduced;
    for (const int64_t size : reduced_shape(op)) reduced.push_back(program.add_axis(stage, {size, true}));
    store.value = builder.term(op, store.indices, reduced, program.pool.truth(true));
    if (std::ranges::any_of(stage.axes, &Axis::reduced)) store.combine = &ir::combiner_of(*op.def);
  } else {
    store.value = builder.element(value, store.indices, program.pool.truth(true));
  }
  stage.stores.push_back(std::move(store));
  while (const auto split = find_split(program, stage))
    split_axis(program, stage, split->first, split->second);

  const auto is_affine_load = [&](const Expr* expr) {
    if (expr->op == &ir::kConvert && is_narrow(expr->operands[0]->dtype) &&
        context.traits.has_narrow_products)
      expr = expr->operands[0];
    return expr->kind == Expr::Kind::load && program.address(expr).is_affine();
  };
  if (contracts && stage.stores[0].combine != nullptr &&
      std::ranges::all_of(stage.stores[0].value->operands, is_affine_load))
    stage.kind = Contraction{.is_convolution = !op.is(ir::kDot)};
  // Only operands that are read where they lie can be handed to a library.
  if (stage.is<Contraction>() && !op.is(ir::kDot) && context.traits.reads_operands_unpacked)
    stage.as<Contraction>()->form = form_of(context, op);
  stage.is_weight_gradient = contracts && op.is(ir::kConvWeightGrad);
  return stage;
}

}  // namespace gradplan::codegen
