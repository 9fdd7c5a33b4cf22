#include "ir/collectives.h"

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

void expect_arithmetic(const Op& op) {
  for (const Value operand : op.operands) {
    expect(operand.dtype() != DType::boolean && !is_narrow(operand.dtype()), op, "cannot combine {}",
           to_string(operand.dtype()));
  }
}

Types infer_bucket(const Op& op) {
  expect_size(op, "replicas", 1);
  expect(!op.operands.empty(), op, "needs an operand");
  return types_of(op.operands);
}

Types infer_all_reduce(const Op& op) {
  const std::string& combiner = op.attributes.text("combiner");
  expect(combiner == "sum" || combiner == "max" || combiner == "min", op,
         "the combiner must be sum, max or min, not {}", quote(combiner));
  expect_arithmetic(op);
  for (const Value operand : op.operands)
    expect(operand.dtype() == op.operands[0].dtype(), op, "its operands must have one dtype");
  return infer_bucket(op);
}

/// Names a collective that is a derivative of `op` after that.
Value derived_from(const Op& op, Value x) {
  const std::string& name = op.result(0)->name;
  return name.empty() ? x : carrying(name + ".d", x);
}

Values gather_or_scatter_jvp(const Op& op, const Values& tangents) {
  return {derived_from(op, linear_jvp(op, tangents)[0])};
}

/// One op for each tangent, since a transpose takes one cotangent.
Values all_reduce_jvp(const Op& op, const Values& tangents) {
  expect(op.attributes.text("combiner") == "sum", op, "only a sum has a derivative");
  Values results;
  for (const Value tangent : tangents) {
    const Value given = tangent ? tangent : full_like(op.operands[results.size()], 0);
    results.push_back(derived_from(op, given.builder().add_like(op, {given})[0]));
  }
  return results;
}

int64_t replicas_of(const Op& op) { return op.attributes.integer("replicas"); }

TensorType part_type(const Op& op, const TensorType& whole) {
  return {whole.dtype, {ceil_div(whole.elements(), expect_size(op, "replicas", 1))}};
}

OpDef marker(std::string_view name) {
  return {.name = name,
          .kind = OpKind::structure,
          .infer = [](const Op& op) { return types_of(op.operands); },
          .evaluate = [](const Op&, Tensors operands) { return *operands[0]; },
          .jvp = [](const Op&, const Values& tangents) { return tangents; }};
}

/// The runtime's collectives do not add 16-bit floats.
Value in_full_precision(Value x, const std::function<Value(Value)>& reduce) {
  return is_narrow(x.dtype()) ? convert(reduce(convert(x, DType::f32)), x.dtype()) : reduce(x);
}

Scalar combine(const std::string& combiner, DType dtype, Scalar a, Scalar b) {
  if (combiner == "sum") {
    const auto wrapped = static_cast<uint64_t>(a.integer) + static_cast<uint64_t>(b.integer);
    return is_float(dtype) ? Scalar{.real = a.real + b.real}
                           : make_scalar(dtype, static_cast<int64_t>(wrapped));
  }
  const bool is_less = is_float(dtype) ? a.real < b.real : a.integer < b.integer;
  return is_less == (combiner == "max") ? b : a;
}

}  // namespace

const OpDef kAllReduce{
    .name = "all_reduce",
    .kind = OpKind::collective,
    .operands = kVariadic,
    .attributes = {{"replicas", AttributeKind::integer}, {"combiner", AttributeKind::text}},
    .infer = infer_all_reduce,
    .jvp = all_reduce_jvp,
    .transpose = [](const Op& op, size_t, Value cotangent) {
      return derived_from(op, all_reduce(cotangent, replicas_of(op)));
    }};

const OpDef kFromReplica{
    .name = "from_replica",
    .kind = OpKind::collective,
    .operands = kVariadic,
    .attributes = {{"replicas", AttributeKind::integer}, {"root", AttributeKind::integer}},
    .infer = [](const Op& op) {
      expect(expect_size(op, "root", 0) < replicas_of(op), op, "there is no replica {}",
             op.attributes.integer("root"));
      return infer_bucket(op);
    }};

const OpDef kAllGather{
    .name = "all_gather",
    .kind = OpKind::collective,
    .attributes = {{"replicas", AttributeKind::integer}},
    .infer =
        [](const Op& op) {
          TensorType type = op.operands[0].type();
          type.shape.insert(type.shape.begin(), expect_size(op, "replicas", 1));
          return Types{type};
        },
    .jvp = gather_or_scatter_jvp,
    .transpose = [](const Op& op, size_t,
                    Value cotangent) { return derived_from(op, reduce_scatter(cotangent)); }};

const OpDef kReduceScatter{
    .name = "reduce_scatter",
    .kind = OpKind::collective,
    .attributes = {{"replicas", AttributeKind::integer}},
    .infer =
        [](const Op& op) {
          const Value x = op.operands[0];
          expect_arithmetic(op);
          expect(x.rank() > 0 && x.shape()[0] == replicas_of(op), op,
                 "{} needs one row for each of {} replicas", to_string(x.type()), replicas_of(op));
          return Types{reduced_type(op, {0})};
        },
    .jvp = gather_or_scatter_jvp,
    .transpose = [](const Op& op, size_t,
                    Value cotangent) { return derived_from(op, all_gather(cotangent, replicas_of(op))); }};

const OpDef kGatherShards{.name = "gather_shards",
                          .kind = OpKind::collective,
                          .attributes = {{"replicas", AttributeKind::integer}},
                          .declares_type = true,
                          .infer = [](const Op& op) {
                            expect_same_type(op, op.operands[0].type(), part_type(op, op.type()));
                            return Types{op.type()};
                          }};

const OpDef kScatterShards{.name = "scatter_shards",
                           .kind = OpKind::collective,
                           .attributes = {{"replicas", AttributeKind::integer}},
                           .infer = [](const Op& op) {
                             expect_arithmetic(op);
                             return Types{part_type(op, op.operands[0].type())};
                           }};

const OpDef kParameterGradient = marker("parameter_gradient");
const OpDef kUnshared = marker("unshared");

bool holds_collective(const Op& op) {
  return is_collective(op) || std::ranges::any_of(op.regions, [](const Block& region) {
           return std::ranges::any_of(region, [](const auto& inner) { return holds_collective(*inner); });
         });
}

Value all_reduce(Value x, int64_t replicas, const std::string& combiner) {
  return in_full_precision(x, [&](Value wide) {
    return apply(kAllReduce, {wide}, {{"replicas", replicas}, {"combiner", combiner}});
  });
}

Value mean_over_replicas(Value x, int64_t replicas) {
  return in_full_precision(
      x, [&](Value wide) { return all_reduce(wide, replicas) / static_cast<double>(replicas); });
}

Value from_replica(Value x, int64_t replicas, int64_t root) {
  return apply(kFromReplica, {x}, {{"replicas", replicas}, {"root", root}});
}

Value all_gather(Value x, int64_t replicas) { return apply(kAllGather, {x}, {{"replicas", replicas}}); }

Value reduce_scatter(Value x) {
  return in_full_precision(
      x, [](Value wide) { return apply(kReduceScatter, {wide}, {{"replicas", wide.shape().at(0)}}); });
}

Value gather_shards(Value part, const Shape& whole, int64_t replicas) {
  return apply(kGatherShards, {part}, {{"replicas", replicas}}, TensorType{part.dtype(), whole});
}

Value scatter_shards(Value x, int64_t replicas) {
  return apply(kScatterShards, {x}, {{"replicas", replicas}});
}

Value carrying(std::string name, Value x) {
  Value result = x;
  while (!is_collective(result.op())) result = result.op().operands.at(0);
  result->name = std::move(name);
  return x;
}

Value parameter_gradient(Value gradient) { return apply(kParameterGradient, {gradient}); }

Value unshared(Value read) { return apply(kUnshared, {read}); }

Tensor evaluate_collective(const Op& op, size_t index, Tensors by_replica, int64_t rank) {
  expect(std::ssize(by_replica) == replicas_of(op), op, "is for {} replicas, not {}", replicas_of(op),
         by_replica.size());
  if (op.is(kFromReplica)) return *by_replica[op.attributes.integer("root")];
  Tensor result(op.results[index].type);
  if (op.is(kAllGather) || op.is(kGatherShards)) {
    const size_t length = by_replica[0]->elements.size();
    for (size_t i = 0; i < result.elements.size(); ++i)
      result.elements[i] = by_replica[i / length]->elements[i % length];
    return result;
  }
  const std::string combiner = op.is(kAllReduce) ? op.attributes.text("combiner") : "sum";
  const int64_t count = std::ssize(result.elements);
  const int64_t first = op.is(kAllReduce) ? 0 : rank * count;
  for (int64_t i = 0; i < std::min(count, std::ssize(by_replica[0]->elements) - first); ++i) {
    Scalar& total = result.elements[i] = by_replica[0]->elements[first + i];
    for (const Tensor* other : by_replica.subspan(1))
      total = combine(combiner, result.type.dtype, total, other->elements[first + i]);
  }
  return result;
}

}  // namespace gradplan::ir
