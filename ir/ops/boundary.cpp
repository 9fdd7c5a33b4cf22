// Where values enter and leave a function, and the ops that give it structure.

#include <cmath>

#include "ir/conditions.h"
#include "ir/grad.h"
#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

Types declared(const Op& op) { return {op.type()}; }
Types no_results(const Op& /*op*/) { return {}; }

Scalar element_of(const Op& op) {
  return std::visit(
      [&]<class T>(const T& number) {
        if constexpr (std::is_arithmetic_v<T>) return make_scalar(op.type().dtype, number);
        return Scalar{};
      },
      op.attributes.at("value"));
}

}  // namespace

const OpDef kInput{.name = "input",
                   .kind = OpKind::source,
                   .operands = 0,
                   .attributes = {{"name", AttributeKind::text}, {"after", AttributeKind::integer}},
                   .declares_type = true,
                   .infer = declared};

const OpDef kRead{.name = "read",
                  .kind = OpKind::source,
                  .operands = 0,
                  .attributes = {{"state", AttributeKind::text}, {"after", AttributeKind::integer}},
                  .declares_type = true,
                  .infer = declared};

const OpDef kWrite{.name = "write",
                   .kind = OpKind::effect,
                   .attributes = {{"state", AttributeKind::text}},
                   .infer = no_results};

const OpDef kOutput{.name = "output",
                    .kind = OpKind::effect,
                    .attributes = {{"name", AttributeKind::text}},
                    .infer = no_results};

const OpDef kCheck{.name = "check",
                   .kind = OpKind::effect,
                   .attributes = {{"limit", AttributeKind::integer},
                                  {"ignored", AttributeKind::ints},
                                  {"subject", AttributeKind::text}},
                   .infer = [](const Op& op) {
                     const DType dtype = op.operands[0].dtype();
                     expect(is_integer(dtype), op, "needs integers, but has {}", to_string(dtype));
                     expect_size(op, "limit", 1);
                     return Types{};
                   }};

// What the commit pass makes of a `check`. The operand is the call's status: (check, position, value).
// For the other two kinds of check the limit is 0. `shows` is empty except for a `check_condition`.
const OpDef kReport{.name = "report",
                    .kind = OpKind::effect,
                    .attributes = {{"check", AttributeKind::integer},
                                   {"shape", AttributeKind::ints},
                                   {"limit", AttributeKind::integer},
                                   {"subject", AttributeKind::text},
                                   {"shows", AttributeKind::text}},
                    .infer = [](const Op& op) {
                      expect_same_type(op, op.operands[0].type(), {DType::i64, {3}});
                      expect(is_valid_shape(op.attributes.ints("shape")), op, "the shape is not valid");
                      expect_size(op, "check", 1);
                      expect_size(op, "limit", 0);
                      expect(shown_dtype(op) || op.attributes.text("shows").empty(), op,
                             "'shows' must be a dtype, or empty");
                      return Types{};
                    }};

const OpDef kConstant{
    .name = "constant",
    .kind = OpKind::source,
    .operands = 0,
    .attributes = {{"value", AttributeKind::number}},
    .declares_type = true,
    .infer =
        [](const Op& op) {
          const Attribute& value = op.attributes.at("value");
          const auto* integer = std::get_if<int64_t>(&value);
          if (!is_float(op.type().dtype) && (integer == nullptr || element_of(op).integer != *integer)) {
            expect(false, op, "{} is not a value of type {}", to_string(value), to_string(op.type().dtype));
          }
          return declared(op);
        },
    .evaluate = [](const Op& op, Tensors) { return Tensor(op.type(), element_of(op)); },
    .axes = keeps_every_axis,
    .cost = operations(0)};

const OpDef kIota{
    .name = "iota",
    .kind = OpKind::source,
    .operands = 0,
    .attributes = {{"axis", AttributeKind::integer}},
    .declares_type = true,
    .infer =
        [](const Op& op) {
          expect_axis(op, op.type().rank());
          return declared(op);
        },
    .evaluate =
        [](const Op& op, Tensors) {
          const int64_t axis = op.attributes.integer("axis");
          return generate(op.type(), [&](const Ints& at) { return make_scalar(op.type().dtype, at[axis]); });
        },
    .axes = keeps_every_axis,
    .cost = operations(0)};

// The operands are `outputs` values, then their cotangents, then `cuts` values, then the inputs.
const OpDef kGrad{.name = "grad",
                  .kind = OpKind::structure,
                  .operands = kVariadic,
                  .attributes = {{"outputs", AttributeKind::integer}, {"cuts", AttributeKind::integer}},
                  .infer = [](const Op& op) {
                    const int64_t outputs = expect_size(op, "outputs", 1);
                    const int64_t cuts = expect_size(op, "cuts", 0);
                    expect(std::ssize(op.operands) > 2 * outputs + cuts, op,
                           "needs {} output(s), their cotangents{} and at least one input", outputs,
                           cuts > 0 ? fmt::format(", {} cut(s)", cuts) : "");
                    for (const Value operand : op.operands) expect_float(op, operand);
                    for (int64_t i = 0; i < outputs; ++i) {
                      expect_same_type(op, op.operands[i].type(), op.operands[outputs + i].type());
                    }
                    return types_of(grad_operands(op).inputs);
                  }};

const OpDef kStopGradient{.name = "stop_gradient",
                          .kind = OpKind::structure,
                          .infer = [](const Op& op) { return types_of(op.operands); },
                          .evaluate = [](const Op&, Tensors operands) { return *operands[0]; }};

// Its region computes one value without storing any other.
const OpDef kFused{
    .name = "fused", .kind = OpKind::structure, .operands = 0, .regions = 1, .infer = [](const Op& op) {
      const Block& region = op.regions.front();
      expect(!region.empty() && region.back()->is(kYield) && region.back()->operands.size() == 1, op,
             "the region must end by yielding one value");
      return types_of(region.back()->operands);
    }};

const OpDef kYield{.name = "yield", .kind = OpKind::marker, .operands = kVariadic, .infer = no_results};

Value input(Builder& builder, const std::string& name, const TensorType& type) {
  const Value value = builder.add(kInput, {}, {{"name", name}, {"after", int64_t{0}}}, type)[0];
  value->name = name;
  return value;
}

Value read(Builder& builder, const StateVariable& variable) {
  const Value value =
      builder.add(kRead, {}, {{"state", variable.name}, {"after", int64_t{0}}}, variable.type)[0];
  value->name = variable.name;
  return value;
}

void write(const std::string& state, Value value) {
  value.builder().add(kWrite, {value}, {{"state", state}});
}

void output(const std::string& name, Value value) { value.builder().add(kOutput, {value}, {{"name", name}}); }

void check(Value integers, int64_t limit, const Ints& ignored, const std::string& subject) {
  integers.builder().add(kCheck, {integers}, {{"limit", limit}, {"ignored", ignored}, {"subject", subject}});
}

Value constant(Builder& builder, const TensorType& type, Scalar value) {
  const Attribute number = is_float(type.dtype) ? Attribute(value.real) : Attribute(value.integer);
  return builder.add(kConstant, {}, {{"value", number}}, type)[0];
}

Value constant(Builder& builder, const TensorType& type, double value) {
  return constant(builder, type, make_scalar(type.dtype, value));
}

Value full_like(Value like, double value) { return constant(like.builder(), like.type(), value); }

std::optional<Scalar> constant_value(Value value) {
  if (!value.is(kConstant)) return std::nullopt;
  return element_of(value.op());
}

Value iota(Builder& builder, const TensorType& type, int64_t axis) {
  return builder.add(kIota, {}, {{"axis", axis}}, type)[0];
}

Values grad(const Values& outputs, const Values& inputs, const Values& cotangents) {
  return grad_with_cuts(outputs, inputs, cotangents, {});
}

Values grad_with_cuts(const Values& outputs, const Values& inputs, const Values& cotangents,
                      const Values& cuts) {
  Values operands;
  for (const Values* part : {&outputs, &cotangents, &cuts, &inputs})
    operands.insert(operands.end(), part->begin(), part->end());
  return outputs.front().builder().add(kGrad, std::move(operands),
                                       {{"outputs", std::ssize(outputs)}, {"cuts", std::ssize(cuts)}});
}

GradOperands split_grad_operands(const Op& grad, std::span<const Value> operands) {
  const size_t outputs = grad.attributes.integer("outputs");
  const size_t cuts = grad.attributes.integer("cuts");
  return {.outputs = operands.first(outputs),
          .cotangents = operands.subspan(outputs, outputs),
          .cuts = operands.subspan(2 * outputs, cuts),
          .inputs = operands.subspan(2 * outputs + cuts)};
}

Value stop_gradient(Value x) { return apply(kStopGradient, {x}); }

}  // namespace gradplan::ir
