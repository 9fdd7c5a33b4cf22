#include "ir/interpreter.h"

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

[[noreturn]] void fail_check(const Op& op, int64_t position, int64_t value) {
  user_error(op.location, "{} {} at position {} is out of range: it must be from 0 to {}",
             op.attributes.text("subject"), value, position, op.attributes.integer("limit") - 1);
}

void run_check(const Op& op, const Tensor& checked) {
  for (int64_t position = 0; position < std::ssize(checked.elements); ++position) {
    const int64_t value = checked.elements[position].integer;
    const bool in_range = value >= 0 && value < op.attributes.integer("limit");
    if (!in_range && !contains(op.attributes.ints("ignored"), value)) fail_check(op, position, value);
  }
}

const Tensor& bound(const Op& op, const NamedTensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  expect(found != tensors.end(), op, "no value was given for '{}'", name);
  expect_same_type(op, op.type(), found->second.type);
  return found->second;
}

class Interpreter {
 public:
  Interpreter(const NamedTensors& inputs, const NamedTensors& state) : inputs_(inputs), state_(state) {}

  void run(const Block& block) {
    for (const auto& op : block) run(*op);
  }

  NamedTensors outputs;
  NamedTensors writes;

 private:
  void run(const Op& op) {
    std::vector<const Tensor*> operands;
    for (const Value operand : op.operands) operands.push_back(&values_.at(operand));
    if (op.def->evaluate) {
      values_[op.result()] = op.def->evaluate(op, operands);
    } else if (op.def->body) {
      run_composite(op, operands);
    } else if (op.is(kFused)) {
      run(op.regions.front());
      values_[op.result()] = values_.at(op.regions.front().back()->operands[0]);
    } else {
      run_boundary(op, operands);
    }
  }

  void run_boundary(const Op& op, Tensors operands) {
    expect(!op.is(kGrad), op, "must be expanded by the differentiate pass before it can be run");
    if (op.is(kInput)) values_[op.result()] = bound(op, inputs_, op.attributes.text("name"));
    if (op.is(kRead)) values_[op.result()] = bound(op, state_, op.attributes.text("state"));
    if (op.is(kOutput)) outputs[op.attributes.text("name")] = *operands[0];
    if (op.is(kWrite)) writes[op.attributes.text("state")] = *operands[0];
    if (op.is(kCheck)) run_check(op, *operands[0]);
    if (op.is(kReport)) {
      const std::vector<Scalar>& status = operands[0]->elements;
      if (status[0].integer == op.attributes.integer("check"))
        fail_check(op, status[1].integer, status[2].integer);
    }
  }

  void run_composite(const Op& op, Tensors operands) {
    Function body;
    NamedTensors arguments;
    Builder builder(body);
    builder.location = op.location;
    Values parameters;
    for (const Tensor* operand : operands) {
      const std::string name = std::to_string(parameters.size());
      parameters.push_back(input(builder, name, operand->type));
      arguments[name] = *operand;
    }
    const Values results = op.def->body(op, parameters);
    Interpreter inner(arguments, state_);
    inner.run(body.body);
    for (size_t i = 0; i < results.size(); ++i) values_[op.result(i)] = inner.values_.at(results[i]);
  }

  const NamedTensors& inputs_;
  const NamedTensors& state_;
  ValueMap<Tensor> values_;
};

}  // namespace

NamedTensors interpret(const Function& function, const NamedTensors& inputs, NamedTensors& state) {
  Interpreter interpreter(inputs, state);
  interpreter.run(function.body);
  for (auto& [name, tensor] : interpreter.writes) state[name] = std::move(tensor);
  return std::move(interpreter.outputs);
}

}  // namespace gradplan::ir
