#include <cctype>
#include <map>

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

/// The size of each letter's axis.
std::map<char, int64_t> letter_sizes(const Op& op, const DotEquation& equation) {
  std::map<char, int64_t> sizes;
  for (size_t side = 0; side < 2; ++side) {
    const std::string& letters = side == 0 ? equation.lhs : equation.rhs;
    const Shape& shape = op.operands[side].shape();
    if (letters.size() != shape.size())
      expect(false, op, "'{}' does not fit the shape {}", letters, to_string(shape));
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const int64_t size = sizes.try_emplace(letters[axis], shape[axis]).first->second;
      expect(size == shape[axis], op, "axis '{}' has size {} on the left but {} on the right", letters[axis],
             size, shape[axis]);
    }
  }
  return sizes;
}

Types infer_dot(const Op& op) {
  expect_float(op, op.operands[0]);
  expect_same_type(op, {op.operands[0].dtype(), {}}, {op.operands[1].dtype(), {}});
  const DotEquation equation = dot_equation(op);
  const std::string all = equation.lhs + equation.rhs + equation.result;
  for (const std::string& letters : {equation.lhs, equation.rhs, equation.result}) {
    for (const char letter : letters) {
      const bool valid = std::isalpha(static_cast<unsigned char>(letter)) != 0 &&
                         std::ranges::count(letters, letter) == 1 && std::ranges::count(all, letter) > 1;
      if (valid) continue;
      expect(false, op, "each axis in {} needs a letter that is once in each of at least two lists",
             quote(op.attributes.text("equation")));
    }
  }
  const std::map<char, int64_t> sizes = letter_sizes(op, equation);
  TensorType type{op.operands[0].dtype(), {}};
  for (const char letter : equation.result) type.shape.push_back(sizes.at(letter));
  return {type};
}

Tensor evaluate_dot(const Op& op, Tensors in) {
  const DotEquation equation = dot_equation(op);
  std::string letters;
  Shape space;
  for (const auto& [letter, size] : letter_sizes(op, equation)) {
    letters += letter;
    space.push_back(size);
  }
  const auto axes_of = [&](const std::string& list) {
    Ints axes;
    for (const char letter : list) axes.push_back(position_of(letters, letter));
    return axes;
  };
  const Ints lhs = axes_of(equation.lhs);
  const Ints rhs = axes_of(equation.rhs);
  const Ints out = axes_of(equation.result);
  Tensor result(op.type());
  for_each_index(space, [&](const Ints& at) {
    result.at(pick(at, out)).real += in[0]->at(pick(at, lhs)).real * in[1]->at(pick(at, rhs)).real;
  });
  return result;
}

Value transpose_dot(const Op& op, size_t index, Value cotangent) {
  const DotEquation e = dot_equation(op);
  if (index == 0) return dot(cotangent, op.operands[1], e.result + "," + e.rhs + "->" + e.lhs);
  return dot(op.operands[0], cotangent, e.lhs + "," + e.result + "->" + e.rhs);
}

AxisLinks dot_axes(const Op& op) {
  const DotEquation equation = dot_equation(op);
  AxisLinks links;
  const auto link = [&](AxisLink::Kind kind, char letter) {
    links.push_back({kind,
                     axis_or_none(equation.result, letter),
                     {axis_or_none(equation.lhs, letter), axis_or_none(equation.rhs, letter)}});
  };
  for (const char letter : equation.result) link(AxisLink::Kind::kept, letter);
  for (const char letter : equation.lhs) {
    if (!contains(equation.result, letter)) link(AxisLink::Kind::reduced, letter);
  }
  return links;
}

Cost dot_cost(const Op& op) {
  const DotEquation equation = dot_equation(op);
  double terms = 1;
  for (size_t i = 0; i < equation.lhs.size(); ++i) {
    if (!contains(equation.result, equation.lhs[i])) terms *= static_cast<double>(op.operands[0].shape()[i]);
  }
  return {.multiply_adds = static_cast<double>(op.type().elements()) * terms};
}

}  // namespace

const OpDef kDot{.name = "dot",
                 .kind = OpKind::contraction,
                 .operands = 2,
                 .attributes = {{"equation", AttributeKind::text}},
                 .infer = infer_dot,
                 .evaluate = evaluate_dot,
                 .jvp = bilinear_jvp,
                 .transpose = transpose_dot,
                 .axes = dot_axes,
                 .cost = dot_cost};

DotEquation dot_equation(const Op& op) {
  const std::string& text = op.attributes.text("equation");
  const size_t comma = text.find(',');
  const size_t arrow = text.find("->");
  if (comma >= arrow || arrow == std::string::npos)
    expect(false, op, "{} is not of the form \"ik,kj->ij\"", quote(text));
  return {text.substr(0, comma), text.substr(comma + 1, arrow - comma - 1), text.substr(arrow + 2)};
}

Value dot(Value lhs, Value rhs, const std::string& equation) {
  return apply(kDot, {lhs, rhs}, {{"equation", equation}});
}

}  // namespace gradplan::ir
