#include "tests/unit/codegen/host_run.h"

#include <algorithm>
#include <cstring>

#include "ir/pauses.h"
#include "ir/text/text.h"

namespace gradplan::test {

io::HostTensor to_host(const ir::Tensor& tensor) {
  std::vector<double> values;
  values.reserve(tensor.elements.size());
  for (const ir::Scalar& element : tensor.elements)
    values.push_back(element.real + static_cast<double>(element.integer));
  return io::HostTensor::from_values(tensor.type, values);
}

ir::Tensor from_host(const io::HostTensor& host) {
  ir::Tensor tensor(host.type);
  for (int64_t i = 0; i < std::ssize(tensor.elements); ++i) {
    ir::Scalar& element = tensor.elements[i];
    if (host.type.dtype == DType::i64) {
      std::memcpy(&element.integer, host.data.data() + i * sizeof(int64_t), sizeof(int64_t));
    } else if (host.type.dtype == DType::boolean) {
      element.integer = std::to_integer<int64_t>(host.data[i]);
    } else {
      element = ir::make_scalar(host.type.dtype, host.value(i));
    }
  }
  return tensor;
}

HostRun::HostRun(const std::string& text, std::shared_ptr<const plan::Plan> plan,
                 const runtime::Options& options)
    : plan_(std::move(plan)), threads_(options.threads) {
  const ir::Module module = ir::parse(text, "test.gpir");
  for (const auto& op : module.functions[0]->body) {
    if (ir::arrival_of(*op) > 0)
      arrivals_[op->attributes.text(op->is(ir::kInput) ? "name" : "state")] = ir::arrival_of(*op);
  }
  const auto add = [&](const std::string& name, const TensorType& type) {
    names_.push_back(name);
    tensors[name] = io::HostTensor::zeros(type);
  };
  const plan::Variant& variant = plan_->entries[0].variants[0];
  for (const plan::StateSlot& slot : plan_->state) add(slot.variable.name, slot.variable.type);
  for (const plan::Slot& slot : variant.inputs) add(slot.name, slot.type);
  for (const plan::Slot& slot : variant.outputs) add(slot.name, slot.type);
  if (plan_->target == plan::Target::cuda) {
    runner_ =
        runtime::make_cuda_runner(*plan_, options, std::vector(names_.size(), runtime::Placement::host));
    for (size_t slot = 0; slot < plan_->state.size(); ++slot) {
      const StateVariable& variable = plan_->state[slot].variable;
      if (variable.is_on_host) pinned_[slot] = runtime::allocate_pinned(0, variable.type.bytes());
    }
    return;
  }
  runner_ = runtime::make_cpu_runner(*plan_, options);
  block_ = Pages(runner_->block_bytes() + 1);
}

void HostRun::set(const ir::NamedTensors& given) {
  for (const auto& [name, tensor] : given) {
    if (tensors.contains(name)) tensors[name] = to_host(tensor);
  }
}

void HostRun::run(int from_pause, int to_pause) {
  if (from_pause == 0 && block_.data() != nullptr)
    std::fill_n(block_.data(), runner_->block_bytes(), std::byte{0xff});
  std::vector<void*> addresses;
  addresses.reserve(names_.size());
  for (const std::string& name : names_)
    addresses.push_back(to_pause == 0 || arrivals_[name] < to_pause ? tensors.at(name).data.data() : nullptr);
  for (const auto& [slot, memory] : pinned_) {
    std::ranges::copy(tensors.at(names_[slot]).data, memory.get());
    if (addresses[slot] != nullptr) addresses[slot] = memory.get();
  }
  const auto take_back = [&] {
    for (const auto& [slot, memory] : pinned_) {
      std::vector<std::byte>& data = tensors.at(names_[slot]).data;
      std::copy_n(memory.get(), data.size(), data.begin());
    }
  };
  try {
    runner_->run({block_.data(), addresses, nullptr, threads_, from_pause, to_pause});
  } catch (const runtime::DataError&) {
    take_back();
    throw;
  }
  take_back();
}

}  // namespace gradplan::test
