#include "runtime/instance.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/executor.h"
#include "runtime/initializer.h"
#include "runtime/padded_calls.h"
#include "runtime/replicas/replicas.h"
#include "runtime/trace.h"
#include "support/failed_condition.h"
#include "support/non_finite.h"
#include "support/suggest.h"

namespace gradplan::runtime {
namespace {

std::string describe_failure(const plan::Variant& variant, const plan::Status& status,
                             std::optional<int64_t> rank) {
  const plan::Check& check = variant.checks.at(status.check - 1);
  const std::string place =
      (check.shape.empty() ? "" : " at index " + to_string(io::unravel(status.position, check.shape))) +
      (rank ? fmt::format(" on rank {}", *rank) : "");
  if (check.shows) return describe_failed_condition(check.subject, *check.shows, status.value, place);
  if (check.limit == 0)
    return fmt::format("{} is {}{}", check.subject, value_of(static_cast<NonFinite>(status.value)), place);
  return fmt::format("{} {}{} is outside the valid range 0 to {}", check.subject, status.value, place,
                     check.limit - 1);
}

std::unique_ptr<Executor> make_executor(const plan::Plan& plan, const Options& options, Trace& trace) {
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants) {
      if (variant.pauses.empty()) continue;
      user_error(variant.pauses[0].origin,
                 "the entry '{}' pauses here for Python to read a value, so only Python can run this plan",
                 entry.name);
    }
  }
  user_check(reinterpret_cast<uintptr_t>(options.bound_arena) % plan::alignment(plan.target) == 0,
             "the arena must be aligned to {} bytes", plan::alignment(plan.target));
  return plan.target == plan::Target::cpu ? make_cpu_executor(plan, options, trace)
                                          : make_cuda_executor(plan, options, trace);
}

io::ElementSource elements_of(const SharedBytes& value, DType dtype) {
  return [value, dtype](int64_t first, std::span<std::byte> bytes) {
    const SharedBytes part = value.part(first * byte_size(dtype), bytes.size());
    std::ranges::copy(part.view, bytes.begin());
    part.evict();
  };
}

}  // namespace

DataError::DataError(const plan::Variant& variant, const plan::Status& status, std::optional<int64_t> rank)
    : UserError(variant.checks.at(status.check - 1).origin, describe_failure(variant, status, rank)),
      status_(status),
      rank_(rank) {}

DataError::DataError(const plan::Status& status, int64_t rank)
    : UserError(fmt::format("rank {} has bad data", rank)), status_(status), rank_(rank) {}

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
      replicas_(std::make_shared<Replicas>(*plan_, options)),
      executor_(make_executor(*plan_, options, *trace_)) {
  for (const plan::Entry& entry : plan_->entries) {
    const plan::Variant& variant = entry.variants[0];
    padded_.push_back(variant.ranges.empty() ? nullptr : std::make_unique<PaddedCalls>(variant));
  }
  for (size_t index = 0; index < plan_->state.size(); ++index) {
    const plan::StateSlot& slot = plan_->state[index];
    if (options.bound_state.contains(slot.variable.name)) continue;
    const uint64_t seed =
        slot.variable.role == StateRole::seed ? replicas_->own_seed(options.seed) : options.seed;
    replicas_->write(*executor_, index,
                     slot.initial.view.empty() ? initial_elements(slot.variable, seed)
                                               : elements_of(slot.initial, slot.variable.type.dtype));
  }
}

Instance::~Instance() = default;

std::string Instance::trace_json() const { return trace_->to_json(*plan_); }

io::HostTensor Instance::read_state(std::string_view name) {
  io::HostTensor value{plan_->state[find_state(*plan_, name)].variable.whole_type()};
  value.data.reserve(value.type.bytes());
  read_state(name, [&](std::span<const std::byte> bytes) {
    value.data.insert(value.data.end(), bytes.begin(), bytes.end());
  });
  return value;
}

void Instance::read_state(std::string_view name, const ByteSink& sink) {
  replicas_->read(*executor_, find_state(*plan_, name), sink);
}

void Instance::write_state(std::string_view name, const io::ElementSource& source) {
  replicas_->write(*executor_, find_state(*plan_, name), source);
}

void Instance::write_state(std::string_view name, const io::HostTensor& value) {
  const size_t index = find_state(*plan_, name);
  const TensorType type = plan_->state[index].variable.whole_type();
  user_check(value.type == type, "the state '{}' is {}, not {}", name, to_string(type),
             to_string(value.type));
  internal_check(std::ssize(value.data) == value.type.bytes(), "a tensor's data does not match its type");
  replicas_->write(*executor_, index, elements_of({value.data}, value.type.dtype));
}

void Instance::share_state(std::span<const size_t> slots) { replicas_->share(*executor_, slots); }

void Instance::run(size_t entry, size_t variant, std::span<const void* const> inputs,
                   std::span<void* const> outputs) {
  const plan::Variant& chosen = plan_->entries.at(entry).variants.at(variant);
  internal_check(inputs.size() == chosen.inputs.size() && outputs.size() == chosen.outputs.size(),
                 "a call needs one pointer for each slot");
  PaddedCalls* const padded = padded_[entry].get();
  if (padded != nullptr) {
    inputs = padded->pad(inputs);
    padded->start();
  }
  replicas_->meet(entry, variant);
  const plan::Status status =
      executor_->run(entry, variant, inputs, padded != nullptr ? padded->redirect(outputs) : outputs);
  if (status.check != 0) report_failure(*plan_, chosen, status);
  if (padded != nullptr) padded->crop(outputs);
}

void Instance::send(size_t entry, size_t variant, std::span<const void* const> inputs) {
  internal_check(inputs.size() == plan_->entries.at(entry).variants.at(variant).inputs.size(),
                 "a call needs one pointer for each slot");
  sent_ = padded_[entry].get();
  executor_->phases().send(entry, variant, sent_ != nullptr ? sent_->pad(inputs) : inputs);
  replicas_->note_sent(entry, variant);
}

void Instance::start() {
  replicas_->meet_for_sent();
  started_ = sent_;
  if (started_ != nullptr) started_->start();
  executor_->phases().start();
}

void Instance::finish(std::span<void* const> outputs) {
  executor_->phases().finish(started_ != nullptr ? started_->redirect(outputs) : outputs);
  if (started_ != nullptr) started_->crop(outputs);
}

}  // namespace gradplan::runtime
