#include "ir/regions.h"

#include <array>
#include <memory_resource>
#include <unordered_set>

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

/// Validates a region's arguments against `arguments`, and gives the types that it yields.
Types expect_region(const Op& op, const Block& region, const Types& arguments) {
  expect(!region.empty() && region.back()->is(kYield), op, "a region must end with a yield");
  const Types actual = types_of(arguments_of(region));
  expect(actual.size() == arguments.size(), op, "its region needs {} argument(s), but has {}",
         arguments.size(), actual.size());
  for (size_t i = 0; i < actual.size(); ++i) expect_same_type(op, arguments[i], actual[i]);
  return types_of(yielded_by(region));
}

void expect_same_types(const Op& op, const Types& expected, const Types& actual) {
  expect(expected.size() == actual.size(), op, "its region must yield {} value(s), not {}", expected.size(),
         actual.size());
  for (size_t i = 0; i < actual.size(); ++i) expect_same_type(op, expected[i], actual[i]);
}

Types infer_custom_vjp(const Op& op) {
  const int64_t count = expect_size(op, "outputs", 1);
  expect(count <= std::ssize(op.operands), op, "has fewer than {} operands", count);
  for (const Value operand : op.operands) expect_float(op, operand);
  Types outputs = types_of(std::span(op.operands).first(count));
  Types arguments = outputs;
  arguments.insert(arguments.end(), outputs.begin(), outputs.end());
  const Types gradients = expect_region(op, op.regions[0], arguments);
  if (!gradients.empty()) expect_same_types(op, types_of(std::span(op.operands).subspan(count)), gradients);
  return outputs;
}

Types expect_loop_body(const Op& op, const Types& arguments) {
  const int64_t carried = op.attributes.integer("carried");
  Types results = expect_region(op, op.regions[0], arguments);
  expect(carried <= std::ssize(results), op, "its region must yield at least the {} carried value(s)",
         carried);
  for (int64_t i = 0; i < carried; ++i) expect_same_type(op, arguments[i], results[i]);
  return results;
}

Types infer_scan(const Op& op) {
  const int64_t trips = expect_size(op, "trips", 1);
  const int64_t carried = expect_size(op, "carried", 0);
  expect(trips <= INT32_MAX, op, "{} trips are too many", trips);
  expect(carried <= std::ssize(op.operands), op, "has fewer than {} operands", carried);
  Types arguments = types_of(op.operands);
  for (TensorType& rows : std::span(arguments).subspan(carried)) {
    expect(rows.rank() > 0 && rows.shape[0] == trips, op, "{} needs one row for each of {} trips",
           to_string(rows), trips);
    rows.shape.erase(rows.shape.begin());
  }
  Types results = expect_loop_body(op, arguments);
  for (TensorType& stack : std::span(results).subspan(carried))
    stack.shape.insert(stack.shape.begin(), trips);
  return results;
}

Types infer_chunked(const Op& op) {
  const int64_t trips = expect_size(op, "trips", 1);
  const int64_t carried = expect_size(op, "carried", 0);
  expect(trips <= INT32_MAX, op, "{} trips are too many", trips);
  expect(carried <= std::ssize(op.operands), op, "has fewer than {} operands", carried);
  const Ints& axes = op.attributes.ints("axes");
  auto axis = axes.begin();
  const auto walked_size = [&](TensorType& type) -> int64_t& {
    expect(axis != axes.end() && *axis >= 0 && *axis < type.rank(), op, "needs an axis of {}",
           to_string(type));
    return type.shape[*axis++];
  };
  Types arguments = types_of(op.operands);
  for (TensorType& whole : std::span(arguments).subspan(carried)) {
    int64_t& size = walked_size(whole);
    expect(size % trips == 0, op, "{} trips do not divide {}", trips, size);
    size /= trips;
  }
  Types results = expect_loop_body(op, arguments);
  for (TensorType& chunk : std::span(results).subspan(carried)) {
    int64_t& size = walked_size(chunk);
    expect(size <= kMaxElements / trips, op, "a result is too large");
    size *= trips;
  }
  expect(axis == axes.end(), op, "has too many axes");
  return results;
}

Types infer_cond(const Op& op) {
  expect_same_type(op, op.operands[0].type(), {DType::boolean, {}});
  Types results = expect_region(op, op.regions[0], {});
  expect_same_types(op, results, expect_region(op, op.regions[1], {}));
  return results;
}

Tensor first_operand(const Op& /*op*/, Tensors operands) { return *operands[0]; }

Values add_arguments(Builder& builder, const Types& types) {
  Values arguments;
  for (const TensorType& type : types) arguments.push_back(builder.add(kArgument, {}, {}, type)[0]);
  return arguments;
}

Values joined(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void collect_ops(const Block& block, std::vector<Op*>& ops) {
  for (const auto& op : block) {
    for (const Block& region : op->regions) collect_ops(region, ops);
    ops.push_back(op.get());
  }
}

void collect_captured(const Block& block, std::pmr::unordered_set<Value, Value::Hash>& known,
                      Values& captured) {
  for (const auto& op : block) {
    for (const Block& region : op->regions) collect_captured(region, known, captured);
    for (const Value operand : op->operands) {
      if (known.insert(operand).second) captured.push_back(operand);
    }
    for (Result& result : op->results) known.emplace(&result);
  }
}

}  // namespace

const OpDef kArgument{.name = "argument",
                      .kind = OpKind::marker,
                      .operands = 0,
                      .declares_type = true,
                      .infer = [](const Op& op) { return Types{op.type()}; }};

const OpDef kVariable{.name = "variable",
                      .kind = OpKind::structure,
                      .infer = [](const Op& op) { return types_of(op.operands); },
                      .evaluate = first_operand,
                      .jvp = [](const Op&, const Values& tangents) { return tangents; }};

const OpDef kWithGradientOf{.name = "with_gradient_of",
                            .kind = OpKind::structure,
                            .operands = 2,
                            .infer =
                                [](const Op& op) {
                                  expect_same_type(op, op.operands[0].type(), op.operands[1].type());
                                  return Types{op.operands[0].type()};
                                },
                            .evaluate = first_operand,
                            .jvp = [](const Op&, const Values& tangents) { return Values{tangents[1]}; }};

// The derivatives of the ops below need autodiff itself, so they are in that pass.
const OpDef kCustomVjp{.name = "custom_vjp",
                       .kind = OpKind::structure,
                       .operands = kVariadic,
                       .attributes = {{"outputs", AttributeKind::integer}},
                       .regions = 1,
                       .infer = infer_custom_vjp};

const OpDef kCheckpoint{
    .name = "checkpoint", .kind = OpKind::structure, .operands = 0, .regions = 1, .infer = [](const Op& op) {
      return expect_region(op, op.regions[0], {});
    }};

const OpDef kScan{.name = "scan",
                  .kind = OpKind::structure,
                  .operands = kVariadic,
                  .attributes = {{"trips", AttributeKind::integer},
                                 {"carried", AttributeKind::integer},
                                 {"reverse", AttributeKind::integer}},
                  .regions = 1,
                  .infer = infer_scan};

const OpDef kChunked{.name = "chunked",
                     .kind = OpKind::structure,
                     .operands = kVariadic,
                     .attributes = {{"trips", AttributeKind::integer},
                                    {"carried", AttributeKind::integer},
                                    {"axes", AttributeKind::ints}},
                     .regions = 1,
                     .infer = infer_chunked};

// What is left of a `checkpoint` once it is opened: its results, and then the values that it captured.
const OpDef kForget{.name = "forget",
                    .kind = OpKind::marker,
                    .operands = kVariadic,
                    .attributes = {{"results", AttributeKind::integer}},
                    .infer = [](const Op& op) {
                      expect(expect_size(op, "results", 0) <= std::ssize(op.operands), op,
                             "has too few operands");
                      return Types{};
                    }};

const OpDef kCond{.name = "cond", .kind = OpKind::structure, .regions = 2, .infer = infer_cond};

Value variable(Value x) { return apply(kVariable, {x}); }

Value with_gradient_of(Value value, Value gradient_of) {
  return apply(kWithGradientOf, {value, gradient_of});
}

Values custom_vjp(const Values& outputs, const Values& inputs, const RegionFunction& backward) {
  Builder& builder = outputs.front().builder();
  const auto body = [&] {
    const Values arguments = add_arguments(builder, types_of(joined(outputs, outputs)));
    Values gradients = backward ? backward(arguments) : Values();
    for (size_t i = 0; i < std::min(gradients.size(), inputs.size()); ++i) {
      if (!gradients[i]) gradients[i] = full_like(inputs[i], 0);
    }
    return gradients;
  };
  return builder.add_with_regions(kCustomVjp, {body}, joined(outputs, inputs),
                                  {{"outputs", std::ssize(outputs)}});
}

Values checkpoint(Builder& builder, const std::function<Values()>& body) {
  return builder.add_with_regions(kCheckpoint, {body});
}

Values scan(Builder& builder, int64_t trips, const Values& carried, const Values& rows,
            const RegionFunction& body, bool reverse) {
  Types arguments = types_of(carried);
  for (const Value each : rows) {
    user_check(each.rank() > 0, builder.location, "scan: a scalar has no rows");
    arguments.push_back({each.dtype(), {each.shape().begin() + 1, each.shape().end()}});
  }
  return builder.add_with_regions(
      kScan, {[&] { return body(add_arguments(builder, arguments)); }}, joined(carried, rows),
      {{"trips", trips}, {"carried", std::ssize(carried)}, {"reverse", int64_t{reverse}}});
}

Values chunked(Builder& builder, int64_t trips, const Values& carried, const Values& wholes, const Ints& axes,
               const RegionFunction& body) {
  const Values operands = joined(carried, wholes);
  Types arguments = types_of(operands);
  for (size_t i = 0; i < wholes.size(); ++i) arguments[carried.size() + i].shape[axes[i]] /= trips;
  return builder.add_with_regions(kChunked, {[&] { return body(add_arguments(builder, arguments)); }},
                                  operands,
                                  {{"trips", trips}, {"carried", std::ssize(carried)}, {"axes", axes}});
}

int64_t operand_axis(const Op& loop, int64_t index) {
  return loop.is(kScan) ? 0 : loop.attributes.ints("axes")[index - loop.attributes.integer("carried")];
}

int64_t result_axis(const Op& loop, int64_t index) {
  return operand_axis(loop, std::ssize(loop.operands) + index - loop.attributes.integer("carried"));
}

Values cond(Value condition, const std::function<Values()>& if_true,
            const std::function<Values()>& if_false) {
  return condition.builder().add_with_regions(kCond, {if_true, if_false}, {condition});
}

Values arguments_of(const Block& region) {
  Values arguments;
  for (size_t i = 0; i < region.size() && region[i]->is(kArgument); ++i)
    arguments.push_back(region[i]->result());
  return arguments;
}

Values captured_by(const Op& op) {
  if (op.regions.empty()) return {};
  // Most regions are small, and this runs for each of them in several passes.
  std::array<std::byte, 4096> buffer;
  std::pmr::monotonic_buffer_resource memory(buffer.data(), buffer.size());
  std::pmr::unordered_set<Value, Value::Hash> known(&memory);
  Values captured;
  for (const Block& region : op.regions) collect_captured(region, known, captured);
  return captured;
}

Values uses_of(const Op& op) {
  return op.regions.empty() ? op.operands : joined(op.operands, captured_by(op));
}

void mark_recomputed(const Op& op) {
  for (Result& result : op.results) result.is_recomputed = true;
  for (const Block& region : op.regions) {
    for (const auto& inner : region) mark_recomputed(*inner);
  }
}

std::vector<Op*> all_ops(const Block& block) {
  std::vector<Op*> ops;
  ops.reserve(block.size());
  collect_ops(block, ops);
  return ops;
}

}  // namespace gradplan::ir
