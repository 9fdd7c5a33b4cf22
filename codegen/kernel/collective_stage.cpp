#include "codegen/kernel/collective_stage.h"

#include <fmt/ranges.h>

#include <utility>

#include "codegen/kernel/update_in_place.h"
#include "ir/collectives.h"
#include "ir/host_memory.h"
#include "ir/regions.h"

namespace gradplan::codegen {
namespace {

using ir::Op;
using ir::Value;

void find_spent(const ir::Block& block, const ir::ValueMap<int64_t>& uses, passes::ValueSet& spent) {
  // What is made outside a loop must last through all of its trips.
  passes::ValueSet made_here;
  for (const auto& op : block) {
    if (ir::is_loop(*op)) find_spent(op->regions[0], uses, spent);
    if (ir::is_loop(*op) || op->is(ir::kFused))
      std::ranges::copy(op->all_results(), std::inserter(made_here, made_here.end()));
    for (const Value operand : op->operands) {
      if (ir::takes_bucket(*op) && made_here.contains(operand) && uses.at(operand) == 1)
        spent.insert(operand);
    }
  }
}

/// All but its count, which follows from its buffers.
plan::Collective describe(const Op& op) {
  using enum plan::Collective::Kind;
  using Combiner = plan::Collective::Combiner;
  if (op.is(ir::kFromReplica)) return {.kind = broadcast, .root = op.attributes.integer("root")};
  if (op.is(ir::kAllGather) || op.is(ir::kGatherShards)) return {.kind = all_gather};
  if (op.is(ir::kReduceScatter) || op.is(ir::kScatterShards))
    return {.kind = reduce_scatter, .dtype = op.type().dtype};
  const std::string& combiner = op.attributes.text("combiner");
  return {all_reduce,
          combiner == "sum"   ? Combiner::sum
          : combiner == "max" ? Combiner::max
                              : Combiner::min,
          op.type().dtype};
}

/// A plan keeps no strides for a buffer, so they are a part of its name.
std::string contents_of(Value result, const Buffer& buffer) {
  if (result->name.empty()) return std::string(result.op().def->name);
  if (buffer.strides == row_major_strides(result.shape())) return result->name;
  return fmt::format("{}.by.{}", result->name, fmt::join(buffer.strides, "."));
}

}  // namespace

passes::ValueSet spent_by_collectives(const ir::Function& function) {
  passes::ValueSet spent;
  if (std::ranges::none_of(function.body, [](const auto& op) { return ir::holds_collective(*op); }))
    return spent;
  ir::ValueMap<int64_t> uses;
  for (const Op* op : ir::all_ops(function.body)) {
    for (const Value operand : op->operands) ++uses[operand];
  }
  find_spent(function.body, uses, spent);
  return spent;
}

void lower_host_copy(LoweringContext& context, const Op& op, std::vector<Stage>& stages) {
  Program& program = context.program;
  const bool is_to_host = op.is(ir::kToHost);
  const BufferId source = context.buffers.at(op.operands[0]);
  program.buffers[source].is_exchanged = true;
  const Buffer& given = program.buffers[source];
  const BufferId target = context.buffers[op.result()] =
      program.add_buffer({.name = given.name,
                          .type = given.type,
                          .strides = given.strides,
                          .space = is_to_host ? plan::Space::host : plan::Space::arena,
                          .origin = op.location,
                          .is_exchanged = true});
  stages.push_back(host_copy_stage(program, source, target, {is_to_host}, op.location));
}

void lower_collective(LoweringContext& context, const Op& op, const passes::ValueSet& spent,
                      std::vector<Stage>& stages) {
  Program& program = context.program;
  Stage stage{.label = std::string(op.def->name), .origin = op.location, .kind = describe(op)};
  const bool in_place = stage.as<plan::Collective>()->is_in_place();
  for (size_t i = 0; i < op.operands.size(); ++i) {
    const Value operand = op.operands[i];
    BufferId source = context.buffers.at(operand);
    const Buffer given = program.buffers[source];
    if (in_place ? !spent.contains(operand) : given.strides != row_major_strides(operand.shape())) {
      const BufferId copy = program.add_temporary(given.name, operand.type(), op.location);
      stages.push_back(copy_stage(program, std::exchange(source, copy), copy));
    }
    const BufferId target = context.buffers[op.result(i)] =
        in_place ? source : program.add_temporary("", op.type(), op.location);
    program.buffers[target].name = contents_of(op.result(i), program.buffers[target]);
    program.buffers[source].is_exchanged = program.buffers[target].is_exchanged = true;
    stage.stores.push_back(
        {target, Indices(op.result(i).rank()), program.load(source, Indices(operand.rank()))});
  }
  stages.push_back(std::move(stage));
}

}  // namespace gradplan::codegen
