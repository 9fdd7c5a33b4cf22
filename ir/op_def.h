#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ir/ir.h"
#include "ir/tensor.h"

namespace gradplan::ir {

enum class OpKind : uint8_t {
  source,       ///< Has no operands: `input`, `read`, `constant`, `iota`.
  elementwise,  ///< Operands and result have one shape.
  movement,     ///< Each result element is one operand element, or padding.
  reduction,    ///< Each result element combines several elements of one operand.
  contraction,  ///< Sums products of two operands.
  composite,    ///< Means its body.
  structure,    ///< Computes nothing itself: it directs a pass, or holds a region.
  effect,       ///< Acts beyond the function: it writes state or an output, or can fail the call.
  marker,       ///< Means something by its place in a block: `argument`, `yield`, `forget`.
  collective,   ///< Takes its operands from every replica.
};

struct AttributeSpec {
  std::string_view name;
  AttributeKind kind;
};

constexpr int64_t kNoAxis = -1;

/// How an axis passes through a primitive: the axis of the result and those of the operands that go together.
/// Each axis that is longer than 1 is in at least one link.
struct AxisLink {
  enum class Kind : uint8_t {
    /// Each position of the result needs only that position of the operands. One that lacks the axis is the
    /// same for all positions.
    kept,
    /// The result lacks the axis. It combines what each position of the operands gives, in any order.
    reduced,
    /// A reshape regroups a run of axes, and these are the outermost. Equal fractions of them hold the same
    /// elements.
    outermost,
    /// These are the innermost of such a run. A step along either is a step to the same element.
    innermost,
    /// A position of the result may need any of the operands', as in a window, a slice or a sort.
    mixed,
  };

  Kind kind = Kind::mixed;
  int64_t result_axis = kNoAxis;
  Ints operand_axes;   ///< For each operand its axis, or kNoAxis.
  int64_t groups = 1;  ///< A mixed axis is this many equal parts, and mixes only within each.
};
using AxisLinks = std::vector<AxisLink>;

/// A primitive's arithmetic, on any target.
struct Cost {
  /// Vector operations for each element of the result, or for each that a reduction combines.
  double operations = 0;
  double multiply_adds = 0;  ///< Of a product, in all.
};

using Types = std::vector<TensorType>;
using Tensors = std::span<const Tensor* const>;
constexpr int kVariadic = -1;

/// Everything about one kind of op. Rules build ordinary ops, so derivatives nest to any order.
struct OpDef {
  std::string_view name;
  OpKind kind = OpKind::elementwise;
  int operands = 1;
  std::vector<AttributeSpec> attributes;
  /// The result types are given when the op is built, and `infer` validates them.
  bool declares_type = false;
  int regions = 0;

  /// Validates operands and attributes, and gives the result types. Throws UserError.
  std::function<Types(const Op&)> infer;
  /// A primitive's value.
  std::function<Tensor(const Op&, Tensors)> evaluate;
  /// A composite's results, built from `operands` in place of the op's own.
  std::function<Values(const Op&, const Values& operands)> body;

  /// The results' tangents, linear in the operands' tangents, of which at least one is not null. Without
  /// this rule a composite has the derivative of its body, and a primitive has none.
  std::function<Values(const Op&, const Values& tangents)> jvp;
  /// The cotangent of operand `index`, in which the op is linear.
  std::function<Value(const Op&, size_t index, Value cotangent)> transpose;
  /// The cotangents of the first operands, where that is better than transposing the `jvp`. `wanted` tells
  /// which operands need one.
  std::function<std::optional<Values>(const Op&, const Values& cotangents, const std::vector<bool>& wanted)>
      vjp;

  /// Each op that a kernel computes has these two.
  std::function<AxisLinks(const Op&)> axes;
  std::function<Cost(const Op&)> cost;

  /// Whether its ops stay even if nothing uses their results.
  bool is_pinned() const { return kind == OpKind::effect || kind == OpKind::marker; }
};

/// Every kind of op, sorted by name.
const std::vector<const OpDef*>& all_op_defs();
const OpDef* find_op_def(std::string_view name);

/// Validates the number of operands and the attributes, then runs the op's shape rule. Throws UserError.
Types infer_types(const Op& op);

}  // namespace gradplan::ir
