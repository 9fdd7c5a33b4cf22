#include "runtime/instance.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/base/strides.h"
#include "runtime/executor.h"
#include "runtime/initializer.h"
#include "runtime/trace.h"
#include "support/suggest.h"

namespace gradplan::runtime {
namespace {

std::string describe_failure(const plan::Variant& variant, const plan::Status& status) {
  const plan::Check& check = variant.checks.at(status.check - 1);
  const std::string place =
      check.shape.empty() ? "" : " at index " + to_string(io::unravel(status.position, check.shape));
  return fmt::format("{} {}{} is outside the valid range 0 to {}", check.subject, status.value, place,
                     check.limit - 1);
}

std::unique_ptr<Executor> make_executor(const plan::Plan& plan, const Options& options, Trace& trace) {
  user_check(reinterpret_cast<uintptr_t>(options.bound_arena) % plan::alignment(plan.target) == 0,
             "the arena must be aligned to {} bytes", plan::alignment(plan.target));
  return plan.target == plan::Target::cpu ? make_cpu_executor(plan, options, trace)
                                          : make_cuda_executor(plan, options, trace);
}

/// The value is row-major.
void write_slot(Executor& executor, size_t index, const plan::StateSlot& slot, const SharedBytes& value) {
  const TensorType& type = slot.variable.type;
  if (is_row_major(type.shape, slot.strides)) {
    value.stream(
        [&](size_t offset, std::span<const std::byte> chunk) { executor.write_state(index, offset, chunk); });
    return;
  }
  // Read first: in bound state, the gaps between the elements may be someone else's.
  std::vector<std::byte> laid_out(spanned_bytes(type, slot.strides));
  if (std::ssize(laid_out) > type.bytes()) executor.read_state(index, laid_out);
  copy_strided(type.shape, byte_size(type.dtype), value.view.data(), row_major_strides(type.shape),
               laid_out.data(), slot.strides);
  executor.write_state(index, 0, laid_out);
}

}  // namespace

DataError::DataError(const plan::Variant& variant, const plan::Status& status)
    : UserError(variant.checks.at(status.check - 1).origin, describe_failure(variant, status)),
      status_(status) {}

size_t find_entry(const plan::Plan& plan, std::string_view name) {
  std::vector<std::string> names;
  for (const plan::Entry& entry : plan.entries) {
    if (entry.name == name) return names.size();
    names.push_back(entry.name);
  }
  user_error("the plan has no entry '{}' (it has {}){}", name, fmt::join(names, ", "),
             did_you_mean(name, names));
}

size_t find_state(const plan::Plan& plan, std::string_view name) {
  for (size_t index = 0; index < plan.state.size(); ++index) {
    if (plan.state[index].variable.name == name) return index;
  }
  std::vector<std::string> names;
  names.reserve(plan.state.size());
  for (const plan::StateSlot& slot : plan.state) names.push_back(slot.variable.name);
  user_error("the plan has no state '{}'{}", name, did_you_mean(name, names));
}

std::vector<std::byte*> bound_state_addresses(const plan::Plan& plan, const Options& options) {
  std::vector<std::byte*> addresses(plan.state.size());
  for (const auto& [name, address] : options.bound_state) {
    user_check(address != nullptr, "the state '{}' is bound to a null pointer", name);
    addresses[find_state(plan, name)] = static_cast<std::byte*>(address);
  }
  return addresses;
}

Instance::Instance(std::shared_ptr<const plan::Plan> plan, const Options& options)
    : plan_(std::move(plan)),
      trace_(std::make_unique<Trace>(options.traced_launches)),
      executor_(make_executor(*plan_, options, *trace_)) {
  for (size_t index = 0; index < plan_->state.size(); ++index) {
    const plan::StateSlot& slot = plan_->state[index];
    if (options.bound_state.contains(slot.variable.name)) continue;
    write_slot(*executor_, index, slot,
               slot.initial.view.empty() ? SharedBytes::from(initial_value(slot.variable, options.seed).data)
                                         : slot.initial);
  }
}

Instance::~Instance() = default;

std::string Instance::trace_json() const { return trace_->to_json(*plan_); }

io::HostTensor Instance::read_state(std::string_view name) {
  const size_t index = find_state(*plan_, name);
  const auto& [variable, strides, initial] = plan_->state[index];
  const TensorType& type = variable.type;
  io::HostTensor laid_out{type, std::vector<std::byte>(spanned_bytes(type, strides))};
  executor_->read_state(index, laid_out.data);
  if (is_row_major(type.shape, strides)) return laid_out;
  return io::HostTensor::from_strided(type, laid_out.data.data(), strides);
}

void Instance::write_state(std::string_view name, const io::HostTensor& value) {
  const size_t index = find_state(*plan_, name);
  const plan::StateSlot& slot = plan_->state[index];
  user_check(value.type == slot.variable.type, "the state '{}' is {}, not {}", name,
             to_string(slot.variable.type), to_string(value.type));
  internal_check(std::ssize(value.data) == value.type.bytes(), "a tensor's data does not match its type");
  write_slot(*executor_, index, slot, SharedBytes{value.data});
}

void Instance::run(size_t entry, size_t variant, std::span<const void* const> inputs,
                   std::span<void* const> outputs) {
  const plan::Variant& chosen = plan_->entries.at(entry).variants.at(variant);
  internal_check(inputs.size() == chosen.inputs.size() && outputs.size() == chosen.outputs.size(),
                 "a call needs one pointer for each slot");
  const plan::Status status = executor_->run(entry, variant, inputs, outputs);
  if (status.check != 0) throw DataError(chosen, status);
}

}  // namespace gradplan::runtime
