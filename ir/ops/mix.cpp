#include "ir/mix.h"

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

// These are small, because the code for one group of results is fully unrolled.
constexpr int64_t kMaxSide = 8;
constexpr size_t kMaxAxes = 2;

Types infer_mix(const Op& op) {
  expect_float(op, op.operands[0]);
  TensorType type = op.operands[0].type();
  const Ints& axes = expect_axes(op, type.rank());
  const int64_t rows = expect_size(op, "rows", 1);
  const int64_t entries = std::ssize(op.attributes.reals("matrix"));
  expect(axes.size() <= kMaxAxes && rows <= kMaxSide && entries <= rows * kMaxSide, op,
         "takes at most {} axes, and a matrix of {} by {}", kMaxAxes, kMaxSide, kMaxSide);
  expect(entries > 0 && entries % rows == 0, op, "{} entries are not {} rows", entries, rows);
  for (const int64_t axis : axes) {
    expect(type.shape[axis] == entries / rows, op, "the matrix has {} columns, but axis {} has size {}",
           entries / rows, axis, type.shape[axis]);
    type.shape[axis] = rows;
  }
  return {type};
}

Tensor evaluate_mix(const Op& op, Tensors operands) {
  const Matrix matrix = matrix_of(op);
  Tensor x = *operands[0];
  for (const int64_t axis : op.attributes.ints("axes")) {
    TensorType type = x.type;
    type.shape[axis] = std::ssize(matrix);
    x = generate(type, [&](Ints at) {
      const Reals& row = matrix[at[axis]];
      Scalar sum;
      for (at[axis] = 0; at[axis] < std::ssize(row); ++at[axis])
        sum.real += row[at[axis]] != 0 ? row[at[axis]] * x.at(at).real : 0;
      return sum;
    });
  }
  return x;
}

Value transpose_mix(const Op& op, size_t /*index*/, Value cotangent) {
  return mix(cotangent, op.attributes.ints("axes"), transposed(matrix_of(op)));
}

Cost mix_cost(const Op& op) {
  return {.operations = 4.0 * static_cast<double>(op.attributes.ints("axes").size())};
}

}  // namespace

const OpDef kMix{.name = "mix",
                 .kind = OpKind::reduction,
                 .attributes = {{"axes", AttributeKind::ints},
                                {"rows", AttributeKind::integer},
                                {"matrix", AttributeKind::reals}},
                 .infer = infer_mix,
                 .evaluate = evaluate_mix,
                 .jvp = linear_jvp,
                 .transpose = transpose_mix,
                 .axes = [](const Op& op) { return aligned_axes(op, op.attributes.ints("axes")); },
                 .cost = mix_cost};

Value mix(Value x, const Ints& axes, const Matrix& matrix) {
  Reals entries;
  for (const Reals& row : matrix) entries.insert(entries.end(), row.begin(), row.end());
  return apply(kMix, {x}, {{"axes", axes}, {"rows", std::ssize(matrix)}, {"matrix", entries}});
}

bool is_view_of_copy(Value x) {
  while (x.is(kSlice) || x.is(kTranspose)) x = x.op().operands[0];
  return x.is(kMix);
}

Matrix matrix_of(const Op& mix) {
  const Reals& entries = mix.attributes.reals("matrix");
  const int64_t columns = std::ssize(entries) / mix.attributes.integer("rows");
  Matrix matrix;
  for (auto row = entries.begin(); row != entries.end(); row += columns)
    matrix.emplace_back(row, row + columns);
  return matrix;
}

Matrix transposed(const Matrix& matrix) {
  Matrix result(matrix[0].size());
  for (const Reals& row : matrix) {
    for (size_t column = 0; column < row.size(); ++column) result[column].push_back(row[column]);
  }
  return result;
}

}  // namespace gradplan::ir
