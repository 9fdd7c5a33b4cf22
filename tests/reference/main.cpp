// Runs a model on the reference interpreter, with no pass but autodiff, and reads and writes every float as
// f64. Tests compare it with PyTorch, and compiled plans with it.

#include <CLI/CLI.hpp>
#include <cstring>

#include "frontend/json/description.h"
#include "ir/interpreter.h"
#include "ir/ops.h"
#include "ir/rewriter.h"
#include "ir/text/text.h"
#include "ir/verifier.h"
#include "passes/autodiff/differentiate.h"
#include "runtime/io/tensor_file.h"

namespace gradplan {
namespace {

struct Options {
  std::string model;
  std::vector<std::string> sizes;
  std::string entry;
  std::vector<std::string> inputs;
  std::string state;
  int64_t steps = 1;
  std::string output;
  std::string save_state;
};

using StoredTensors = std::map<std::string, io::StoredTensor>;

std::pair<std::string, std::string> split_assignment(const std::string& text) {
  const size_t equals = text.find('=');
  user_check(equals != std::string::npos, "'{}' is not of the form NAME=VALUE", text);
  return {text.substr(0, equals), text.substr(equals + 1)};
}

ir::Module read_model(const Options& options) {
  const SharedBytes bytes = map_file(options.model);
  const std::string_view text(reinterpret_cast<const char*>(bytes.view.data()), bytes.view.size());
  if (options.model.ends_with(".gpir")) return ir::parse(text, options.model);
  frontend::SizeOverrides overrides;
  for (const std::string& size : options.sizes) {
    const auto [name, list] = split_assignment(size);
    std::vector<int64_t>& values = overrides.emplace_back(name, std::vector<int64_t>()).second;
    for (const std::string& value : CLI::detail::split(list, ',')) {
      user_check(CLI::detail::lexical_cast(value, values.emplace_back()), "'{}' is not a whole number",
                 value);
    }
  }
  return frontend::read_description(text, options.model, overrides);
}

ir::Tensor load(const io::StoredTensor& stored, const TensorType& type) {
  user_check(stored.shape == type.shape, "{} has the shape {}, not {}", stored.origin,
             to_string(stored.shape), to_string(type.shape));
  const bool real = is_float(type.dtype);
  const io::HostTensor wide = stored.read(real ? DType::f64 : DType::i64);
  ir::Tensor tensor(type);
  for (size_t i = 0; i < tensor.elements.size(); ++i) {
    ir::Scalar& element = tensor.elements[i];
    std::memcpy(real ? static_cast<void*>(&element.real) : &element.integer, &wide.data[8 * i], 8);
  }
  return tensor;
}

void save(const std::string& path, const ir::NamedTensors& tensors) {
  if (path.empty()) return;
  std::map<std::string, io::HostTensor> file;
  for (const auto& [name, tensor] : tensors) {
    const bool real = is_float(tensor.type.dtype);
    const TensorType type{real ? DType::f64 : tensor.type.dtype, tensor.type.shape};
    io::HostTensor& saved = file[name] = io::HostTensor::zeros(type);
    const int64_t bytes = byte_size(type.dtype);
    for (size_t i = 0; i < tensor.elements.size(); ++i) {
      const ir::Scalar& element = tensor.elements[i];
      // A narrow integer is the first bytes of a wide one.
      std::memcpy(&saved.data[bytes * i], real ? static_cast<const void*>(&element.real) : &element.integer,
                  bytes);
    }
  }
  io::write_safetensors(path, file);
}

ir::NamedTensors initial_state(const ir::Module& module, const std::string& path) {
  const StoredTensors stored = path.empty() ? StoredTensors() : io::read_tensor_file(path).tensors;
  ir::NamedTensors state;
  for (const auto& [name, type, role, initializer, whole_shape, is_on_host] : module.state) {
    if (stored.contains(name)) {
      state[name] = load(stored.at(name), type);
    } else {
      user_check(initializer.kind == Initializer::Kind::constant,
                 "--state must give '{}', which starts at random", name);
      state[name] = ir::Tensor(type, ir::make_scalar(type.dtype, initializer.a));
    }
  }
  return state;
}

std::map<std::string, TensorType> inputs_of(const ir::Function& function) {
  std::map<std::string, TensorType> types;
  for (const auto& op : function.body) {
    if (op->is(ir::kInput)) types[op->attributes.text("name")] = op->type();
  }
  return types;
}

const ir::Function& find_variant(const ir::Module& module, const std::string& entry,
                                 const StoredTensors& given) {
  const auto fits = [&](const auto& input) {
    return given.contains(input.first) && given.at(input.first).shape == input.second.shape;
  };
  for (const auto& function : module.functions) {
    const std::string& wanted = entry.empty() ? module.functions.front()->name : entry;
    if (function->name == wanted && std::ranges::all_of(inputs_of(*function), fits)) return *function;
  }
  user_error("no variant of the entry takes the given inputs");
}

void run(const Options& options) {
  ir::Module module = read_model(options);
  passes::differentiate(module);
  for (const auto& function : module.functions) ir::remove_dead_ops(*function);
  ir::verify(module);

  StoredTensors given;
  for (const std::string& input : options.inputs) {
    const auto [name, path] = split_assignment(input);
    given[name] = io::read_tensor_file(path).select(name);
  }
  const ir::Function& function = find_variant(module, options.entry, given);
  ir::NamedTensors inputs;
  for (const auto& [name, type] : inputs_of(function)) inputs[name] = load(given.at(name), type);

  ir::NamedTensors state = initial_state(module, options.state);
  ir::NamedTensors outputs;
  for (int64_t step = 0; step < options.steps; ++step) outputs = ir::interpret(function, inputs, state);
  save(options.output, outputs);
  // As in gradplan-run, these are settings of a run rather than its results.
  for (const StateVariable& variable : module.state) {
    if (variable.role == StateRole::seed || variable.role == StateRole::hyperparameter)
      state.erase(variable.name);
  }
  save(options.save_state, state);
}

}  // namespace
}  // namespace gradplan

int main(int argc, char** argv) {
  return gradplan::run_program("gradplan-reference", [&] {
    gradplan::Options options;
    CLI::App app("Runs a model on the f64 reference interpreter.");
    app.add_option("model", options.model, "A .json description or .gpir text")->required();
    app.add_option("--size", options.sizes, "NAME=N[,N...]")->allow_extra_args(false);
    app.add_option("--entry", options.entry, "The default is the first");
    app.add_option("--input", options.inputs, "NAME=FILE, which holds exactly one batch");
    app.add_option("--state", options.state, "State that it omits starts from its constant initializer");
    app.add_option("--steps", options.steps, "How many calls to make on the same inputs");
    app.add_option("--output", options.output, "Where to write the last call's outputs");
    app.add_option("--save-state", options.save_state, "Where to write the final state");
    try {
      app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app.exit(error) == 0 ? 0 : 2;
    }
    gradplan::run(options);
    return 0;
  });
}
