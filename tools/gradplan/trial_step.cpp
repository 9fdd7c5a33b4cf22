#include "tools/gradplan/trial_step.h"

#include <cmath>

#include "driver/driver.h"
#include "frontend/json/description.h"
#include "ir/interpreter.h"
#include "ir/rewriter.h"
#include "passes/autodiff/differentiate.h"
#include "runtime/instance.h"

namespace gradplan {
namespace {

constexpr int kSteps = 3;

constexpr std::string_view kModel = R"({
  "format": 1,
  "inputs": {"image": "f32[8,4,8,8]", "target": "f32[8,16]"},
  "graph": [
    {"name": "conv", "op": "conv2d", "args": ["image"], "out_channels": 8, "kernel_size": 3},
    {"op": "silu"},
    {"op": "flatten", "start_dim": 1},
    {"name": "dense", "op": "linear", "out_features": 16},
    {"name": "loss", "op": "mse_loss", "args": ["dense", "target"]}
  ],
  "entries": {
    "train": {"minimize": "loss", "optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9}, "outputs": ["loss"]}
  }
})";

ir::Module read_model() { return frontend::read_description(kModel, "doctor.json", {}); }

io::HostTensor wave(const TensorType& type) {
  std::vector<double> values(type.elements());
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<double>(i * i));
  return io::HostTensor::from_values(type, values);
}

ir::Tensor for_interpreter(const io::HostTensor& host) {
  ir::Tensor tensor(host.type);
  for (int64_t i = 0; i < host.type.elements(); ++i)
    tensor.elements[i] = ir::make_scalar(host.type.dtype, host.value(i));
  return tensor;
}

}  // namespace

double trial_step_error(const CompileOptions& options, int device) {
  const auto plan = std::make_shared<const plan::Plan>(driver::Compiler(options).compile(read_model()));
  runtime::Instance instance(plan, {.device = device});
  const plan::Variant& variant = plan->entries.front().variants.front();

  ir::Module reference = read_model();
  passes::differentiate(reference);
  ir::Function& function = *reference.functions.front();
  ir::remove_dead_ops(function);
  ir::NamedTensors state;
  for (const StateVariable& variable : reference.state)
    state[variable.name] = for_interpreter(instance.read_state(variable.name));

  std::vector<io::HostTensor> batch;
  std::vector<const void*> addresses;
  ir::NamedTensors inputs;
  for (const plan::Slot& slot : variant.inputs) {
    addresses.push_back(batch.emplace_back(wave(slot.type)).data.data());
    inputs[slot.name] = for_interpreter(batch.back());
  }

  double largest = 0;
  const auto compare = [&](const io::HostTensor& found, const ir::Tensor& expected) {
    for (int64_t i = 0; i < found.type.elements(); ++i) {
      const ir::Scalar& element = expected.elements[i];
      const double error = std::abs(found.value(i) - element.real - static_cast<double>(element.integer));
      if (error > largest || std::isnan(error)) largest = error;
    }
  };
  io::HostTensor loss = io::HostTensor::zeros(variant.outputs.front().type);
  void* const output = loss.data.data();
  for (int step = 0; step < kSteps; ++step) {
    instance.run(0, 0, addresses, {&output, 1});
    compare(loss, ir::interpret(function, inputs, state).at("loss"));
  }
  for (const auto& [name, expected] : state) compare(instance.read_state(name), expected);
  return largest;
}

}  // namespace gradplan
