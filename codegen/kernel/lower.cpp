#include "codegen/kernel/lower.h"

#include <algorithm>
#include <map>
#include <utility>

#include "codegen/kernel/collective_stage.h"
#include "codegen/kernel/stage_builder.h"
#include "codegen/kernel/update_in_place.h"
#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/host_memory.h"
#include "ir/indexing.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "passes/lower/mix_precision.h"

namespace gradplan::codegen {
namespace {

using ir::Op;
using ir::Value;
using plan::Space;

Value root_of(const Op& fused) { return ir::yielded_by(fused.regions[0])[0]; }

class FunctionLowering {
 public:
  FunctionLowering(const std::vector<plan::StateSlot>& state, Program& program,
                   std::vector<std::byte>& constants, const passes::TargetTraits& traits)
      : slots_(state),
        program_(program),
        context_{.program = program, .constants = constants, .traits = traits} {}

  std::vector<Stage> lower(const ir::Function& function) {
    spent_ = spent_by_collectives(function);
    for (const auto& [name, value] : function.sizes) program_.variant.sizes.push_back({name, value});
    for (const auto& op : function.body) lower(*op);
    update_in_place(program_, stages_, updates_);

    return std::move(stages_);
  }

 private:
  void lower(const Op& op) {
    plan::Variant& variant = program_.variant;
    if (op.is(ir::kFused)) {
      const Value root = root_of(op);
      const BufferId buffer = compute(root, add_temporary(op.result(), root.op().def->name));
      context_.buffers[op.result()] = buffer;
      if (op.result()->is_recomputed)
        stages_.back().recomputed_flops = std::max<int64_t>(flops(stages_.back()), 1);
    } else if (ir::is_loop(op)) {
      lower_loop(op);
    } else if (ir::is_collective(op)) {
      lower_collective(context_, op, spent_, stages_);
    } else if (ir::is_host_copy(op)) {
      lower_host_copy(context_, op, stages_);
    } else if (op.is(ir::kRead)) {
      context_.buffers[op.result()] = state_buffer(op);
      buffer_of(op.result()).after = ir::arrival_of(op);
    } else if (op.is(ir::kTensor)) {
      context_.buffers[op.result()] = add_tensor(context_, op);
    } else if (op.is(ir::kWrite)) {
      updates_.push_back({context_.buffers.at(op.operands[0]), state_buffer(op)});
    } else if (op.is(ir::kInput)) {
      context_.buffers[op.result()] = add_temporary(op.result(), op.def->name);
      bind_slot(op, op.result(), Space::input, variant.inputs);
      buffer_of(op.result()).after = ir::arrival_of(op);
    } else if (op.is(ir::kPause)) {
      lower_pause(op);
    } else if (op.is(ir::kOutput)) {
      bind_slot(op, op.operands[0], Space::output, variant.outputs);
    } else if (!op.is(ir::kForget)) {
      internal_check(op.is(ir::kReport), "{} was not lowered", op.def->name);
      buffer_of(op.operands[0]).space = Space::status;
      const ir::Attributes& given = op.attributes;
      variant.checks.push_back({given.text("subject"), given.ints("shape"), given.integer("limit"),
                                op.location, ir::shown_dtype(op)});
    }
  }

  void lower_pause(const Op& op) {
    plan::Variant& variant = program_.variant;
    plan::Pause& pause = variant.pauses.emplace_back(plan::Pause{.name = op.attributes.text("name"),
                                                                 .checks = op.attributes.integer("checks"),
                                                                 .origin = op.location});
    if (const Value value = ir::value_at(op)) {
      pause.output = std::ssize(variant.outputs);
      bind_slot(op, value, Space::output, variant.outputs);
    }
    if (const Value status = ir::status_at(op)) {
      buffer_of(status).space = Space::status;
      buffer_of(status).slot = std::ssize(variant.pauses);
    }
    stages_.push_back({.label = pause.name, .origin = op.location, .kind = PauseMark{}});
  }

  Buffer& buffer_of(Value value) { return program_.buffers[context_.buffers.at(value)]; }

  /// The carried values are to the body what state is to a function. The copy into a stack fuses
  /// away wherever a map makes it.
  void lower_loop(const Op& scan) {
    const ir::Block& body = scan.regions[0];
    const ir::Values arguments = ir::arguments_of(body);
    const ir::Values& yielded = ir::yielded_by(body);
    const int64_t carried = scan.attributes.integer("carried");
    const int64_t trips = scan.attributes.integer("trips");
    const bool reverse = scan.is(ir::kScan) && scan.attributes.integer("reverse") != 0;
    for (int64_t i = 0; i < std::ssize(scan.results); ++i) {
      const BufferId buffer = context_.buffers[scan.result(i)] =
          add_temporary(scan.result(i), i < carried ? "carried" : "stack");
      if (i >= carried) continue;
      program_.buffers[buffer].is_carried = true;
      context_.buffers[body[i]->result()] = buffer;
      stages_.push_back(copy_stage(program_, context_.buffers.at(scan.operands[i]), buffer));
    }
    const BufferId counter = set_counter(scan, number(reverse ? trips - 1 : 0));
    program_.buffers[counter].is_carried = true;
    const Expr* trip = program_.load(counter, {});
    const Index row = program_.pool.bounded(trip, {0, trips - 1});

    std::vector<Stage> outer_stages = std::exchange(stages_, {});
    for (int64_t i = carried; i < std::ssize(scan.operands); ++i) {
      const BufferId part = context_.buffers[arguments[i]] = add_temporary(arguments[i], "row");
      context_.rows[part] = {context_.buffers.at(scan.operands[i]),
                             [&scan, &arguments, row, i](const Indices& at) {
                               return place_in_whole(scan.operands[i].type(), arguments[i].type(), at, row,
                                                     ir::operand_axis(scan, i));
                             }};
    }
    // A row is copied once something needs it at a fixed address. Each result leaves as soon as it is made.
    std::vector<bool> has_left(scan.results.size());
    const auto fetch = [&](Value value) {
      const int64_t i = ir::position_of(arguments, value);
      if (i == std::ssize(arguments) || context_.rows.erase(context_.buffers.at(value)) == 0) return;
      stages_.push_back(copy_stage(program_, context_.buffers.at(scan.operands[i]),
                                   context_.buffers.at(value), row, ir::operand_axis(scan, i)));
    };
    for (const auto& op : std::span(body).subspan(arguments.size())) {
      if (!op->is(ir::kFused) || passes::is_product(root_of(*op).op())) ir::for_each_use(*op, fetch);
      if (!op->is(ir::kYield)) lower(*op);
      for (int64_t i = carried; i < std::ssize(yielded); ++i) {
        if (has_left[i] || (&yielded[i].op() != op.get() && !op->is(ir::kYield))) continue;
        has_left[i] = true;
        stages_.push_back(copy_stage(program_, context_.buffers.at(yielded[i]),
                                     context_.buffers.at(scan.result(i)), row, ir::result_axis(scan, i)));
      }
    }
    std::vector<Update> updates;
    updates.reserve(carried + 1);
    for (int64_t i = 0; i < carried; ++i)
      updates.push_back({context_.buffers.at(yielded[i]), context_.buffers.at(scan.result(i))});
    updates.push_back(
        {set_counter(scan, program_.pool.apply(ir::kAdd, DType::i32, {trip, number(reverse ? -1 : 1)})),
         counter});
    update_in_place(program_, stages_, updates);

    outer_stages.push_back({.label = "scan", .origin = scan.location, .kind = LoopMark{true, trips}});
    std::ranges::move(stages_, std::back_inserter(outer_stages));
    outer_stages.push_back({.label = "scan", .origin = scan.location, .kind = LoopMark{false, trips}});
    stages_ = std::move(outer_stages);
  }

  const Expr* number(int64_t value) { return program_.pool.constant(DType::i32, {.integer = value}); }

  BufferId set_counter(const Op& scan, const Expr* value) {
    const BufferId counter = program_.add_temporary("trip", {DType::i32, {}}, scan.location);
    stages_.push_back({.label = "count", .origin = scan.location, .stores = {{counter, {}, value}}});
    return counter;
  }

  BufferId add_temporary(Value value, std::string_view fallback_name) {
    return program_.add_temporary(value->name.empty() ? std::string(fallback_name) : value->name,
                                  value.type(), value.op().location, value->layout);
  }

  BufferId compute(Value value, BufferId target) {
    Stage stage = build_stage(context_, value, target);
    user_check(stage.points() < kMaxCount, stage.origin, "{} is too large: it takes {} steps or more",
               stage.label, kMaxCount);
    // A view that no fixed steps describe is copied, rather than giving up on a fast contraction.
    if (value.op().def->kind == ir::OpKind::contraction && !stage.is<Contraction>() &&
        stage.stores[0].combine != nullptr) {
      for (const Value operand : value.op().operands) {
        if (context_.buffers.contains(operand)) continue;
        const BufferId copy = compute(operand, add_temporary(operand, operand.op().def->name));
        context_.buffers[operand] = copy;
      }
      stage = build_stage(context_, value, target);
    }
    stages_.push_back(std::move(stage));
    return target;
  }

  void bind_slot(const Op& op, Value value, Space space, std::vector<plan::Slot>& slots) {
    Buffer& buffer = buffer_of(value);
    buffer.name = op.attributes.text("name");
    buffer.space = space;
    buffer.slot = std::ssize(slots);
    slots.push_back({buffer.name, buffer.type, buffer.strides});
  }

  BufferId state_buffer(const Op& op) {
    const std::string& name = op.attributes.text("state");
    if (!state_.contains(name)) {
      const auto slot =
          std::ranges::find_if(slots_, [&](const auto& each) { return each.variable.name == name; });
      state_[name] = program_.add_temporary(name, slot->variable.type, op.location);
      Buffer& buffer = program_.buffers.back();
      buffer.space = Space::state;
      buffer.slot = slot - slots_.begin();
      buffer.strides = slot->strides;
    }
    return state_[name];
  }

  const std::vector<plan::StateSlot>& slots_;
  Program& program_;
  LoweringContext context_;
  std::map<std::string, BufferId> state_;
  std::vector<Stage> stages_;
  std::vector<Update> updates_;
  passes::ValueSet spent_;
};

}  // namespace

std::vector<Stage> lower_to_stages(const std::vector<plan::StateSlot>& state, const ir::Function& function,
                                   Program& program, std::vector<std::byte>& constants,
                                   const passes::TargetTraits& traits) {
  return FunctionLowering(state, program, constants, traits).lower(function);
}

}  // namespace gradplan::codegen
