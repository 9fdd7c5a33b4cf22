#include "codegen/kernel/lower.h"

#include <map>

#include "codegen/kernel/stage_builder.h"
#include "codegen/kernel/update_in_place.h"
#include "ir/ops.h"

namespace gradplan::codegen {
namespace {

using ir::Op;
using ir::Value;
using plan::Space;

void check_types(const ir::Block& block) {
  for (const auto& op : block) {
    for (const ir::Block& region : op->regions) check_types(region);
    for (const ir::Result& result : op->results) {
      user_check(result.type.dtype != DType::bf16, op->location, "bf16 cannot be compiled yet; use f32");
    }
  }
}

class FunctionLowering {
 public:
  FunctionLowering(const ir::Module& module, Program& program, std::vector<std::byte>& constants)
      : module_(module), program_(program), context_{program, constants} {}

  std::vector<Stage> lower(const ir::Function& function) {
    check_types(function.body);
    for (const auto& [name, value] : function.sizes) program_.variant.sizes.push_back({name, value});
    for (const auto& op : function.body) lower(*op);
    update_in_place(program_, stages_, updates_);
    return std::move(stages_);
  }

 private:
  void lower(const Op& op) {
    plan::Variant& variant = program_.variant;
    if (op.is(ir::kFused)) {
      const Value root = op.regions[0].back()->operands[0];
      const BufferId buffer = compute(root, add_temporary(op.result(), root.op().def->name));
      context_.buffers[op.result()] = buffer;
    } else if (op.is(ir::kRead)) {
      context_.buffers[op.result()] = state_buffer(op);
    } else if (op.is(ir::kWrite)) {
      updates_.push_back({context_.buffers.at(op.operands[0]), state_buffer(op)});
    } else if (op.is(ir::kInput)) {
      context_.buffers[op.result()] = add_temporary(op.result(), op.def->name);
      bind_slot(op, op.result(), Space::input, variant.inputs);
    } else if (op.is(ir::kOutput)) {
      bind_slot(op, op.operands[0], Space::output, variant.outputs);
    } else {
      internal_check(op.is(ir::kReport), "{} was not lowered", op.def->name);
      program_.buffers[context_.buffers.at(op.operands[0])].space = Space::status;
      const ir::Attributes& given = op.attributes;
      variant.checks.push_back(
          {given.text("subject"), given.ints("shape"), given.integer("limit"), op.location});
    }
  }

  BufferId add_temporary(Value value, std::string_view fallback_name) {
    return program_.add_temporary(value->name.empty() ? std::string(fallback_name) : value->name,
                                  value.type(), value.op().location, value->layout);
  }

  BufferId compute(Value value, BufferId target) {
    Stage stage = build_stage(context_, value, target);
    // A view that no fixed steps describe is copied, rather than giving up on a fast contraction.
    if (value.op().def->kind == ir::OpKind::contraction && !stage.is_contraction &&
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
    Buffer& buffer = program_.buffers[context_.buffers.at(value)];
    buffer.name = op.attributes.text("name");
    buffer.space = space;
    buffer.slot = std::ssize(slots);
    slots.push_back({buffer.name, buffer.type, buffer.strides});
  }

  BufferId state_buffer(const Op& op) {
    const std::string& name = op.attributes.text("state");
    if (!state_.contains(name)) {
      const StateVariable* variable = module_.find_state(name);
      state_[name] = program_.add_temporary(name, variable->type, op.location);
      program_.buffers.back().space = Space::state;
      program_.buffers.back().slot = variable - module_.state.data();
    }
    return state_[name];
  }

  const ir::Module& module_;
  Program& program_;
  LoweringContext context_;
  std::map<std::string, BufferId> state_;
  std::vector<Stage> stages_;
  std::vector<Update> updates_;
};

}  // namespace

std::vector<Stage> lower_to_stages(const ir::Module& module, const ir::Function& function, Program& program,
                                   std::vector<std::byte>& constants) {
  return FunctionLowering(module, program, constants).lower(function);
}

}  // namespace gradplan::codegen
