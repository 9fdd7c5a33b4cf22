#include "tools/run/state_file.h"

#include <fmt/format.h>

#include <set>

#include "runtime/initializer.h"
#include "support/suggest.h"
#include "support/units.h"
#include "tools/run/progress.h"
#include "tools/run/state_names.h"

namespace gradplan::run {
namespace {

using Names = std::vector<std::string>;

bool may_start_fresh(const StateVariable& variable) {
  // Batch norm's counter is a buffer by name, but PyTorch too lets a state_dict omit it.
  return variable.role == StateRole::optimizer || variable.role == StateRole::counter ||
         variable.name.ends_with("num_batches_tracked");
}

/// "'a', 'b', 'c' and 4 more"
std::string first_few(const Names& names) {
  constexpr size_t kShown = 3;
  const auto shown = std::span(names).first(std::min(kShown, names.size()));
  return fmt::format("'{}'{}", fmt::join(shown, "', '"),
                     names.size() > kShown ? fmt::format(" and {} more", names.size() - kShown) : "");
}

io::ElementSource elements_of(const io::StoredTensor& stored, DType dtype) {
  return [&stored, dtype](int64_t first, std::span<std::byte> bytes) {
    const int64_t count = std::ssize(bytes) / byte_size(dtype);
    stored.read(first, count, dtype, bytes.data());
    stored.data.part(first * stored.encoding.bytes, count * stored.encoding.bytes).evict();
  };
}

}  // namespace

void load_state(const io::TensorFile& file, bool partial, runtime::Instance& instance) {
  const Names names = file.names();
  std::set<std::string> unused(names.begin(), names.end());
  Names missing;
  Names kept;
  Names fresh_optimizer_state;
  bool has_optimizer_state = false;
  for (const plan::StateSlot& slot : instance.plan().state) {
    const StateVariable& variable = slot.variable;
    if (!is_saved(variable)) continue;
    const Names holders = holders_of(slot, file);
    if (holders.empty()) {
      // PyTorch's state_dict leaves out some tensors that a model reads, such as buffers that are not
      // persistent.
      if (variable.role == StateRole::buffer && !slot.initial.view.empty()) {
        kept.push_back(variable.name);
      } else if (!may_start_fresh(variable)) {
        missing.push_back(variable.name);
      }
      if (variable.role != StateRole::optimizer) continue;
      fresh_optimizer_state.push_back(variable.name);
      // The optimizer state that a plan was saved with does not fit the weights that were just loaded.
      if (!slot.initial.view.empty())
        instance.write_state(variable.name, runtime::initial_elements(variable, 0));
      continue;
    }
    const io::StoredTensor& stored = file.at(holders[0]);
    user_check(stored.shape == variable.whole_type().shape, "{} has the shape {}, but the plan's is {}",
               stored.origin, to_string(stored.shape), to_string(variable.whole_type().shape));
    for (const std::string& name : holders) {
      user_check(name == holders[0] || file.raw.at(name) == file.raw.at(holders[0]),
                 "'{}' and '{}' differ in '{}', but in the plan they are one tied tensor", holders[0], name,
                 file.path);
      unused.erase(name);
    }
    instance.write_state(variable.name, elements_of(stored, variable.type.dtype));
    has_optimizer_state = has_optimizer_state || variable.role == StateRole::optimizer;
  }

  const Names extra(unused.begin(), unused.end());
  if (!missing.empty()) {
    user_check(partial, "'{}' lacks {} (--partial-state would initialise what is missing){}", file.path,
               first_few(missing), did_you_mean(missing[0], extra));
    note(fmt::format("initialised {}, which '{}' lacks", first_few(missing), file.path));
  }
  if (!kept.empty()) note(fmt::format("kept the plan's {}, which '{}' lacks", first_few(kept), file.path));
  if (has_optimizer_state && !fresh_optimizer_state.empty()) {
    note(fmt::format("'{}' has only part of the optimizer's state; starting fresh: {}", file.path,
                     first_few(fresh_optimizer_state)));
  }
  if (!extra.empty()) {
    note(fmt::format("the plan has no use for {} of '{}': {}; a saved state keeps such tensors as they are",
                     counted(std::ssize(extra), "tensor"), file.path, first_few(extra)));
  }
}

void save_state(const std::string& path, runtime::Instance& instance, const RunRecord& record,
                const io::TensorFile& loaded, const ReplicaGroup& replicas) {
  const std::vector<plan::StateSlot>& slots = instance.plan().state;
  // The file decides the order, so the leader calls for each sharded slot when it gets there.
  const auto call_for = [&](size_t index) {
    if (replicas.communicator())
      replicas.communicator()->broadcast(std::as_writable_bytes(std::span(&index, 1)), 0);
    return index;
  };
  if (!replicas.is_leader()) {
    for (size_t index = call_for(0); index < slots.size(); index = call_for(0))
      instance.read_state(slots[index].variable.name, [](std::span<const std::byte>) {});
    return;
  }
  const StateContents contents =
      contents_for(instance.plan(), loaded, !loaded.path.empty() && is_same_file(path, loaded.path));
  std::map<std::string, io::StreamedTensor> tensors;
  for (const auto& [name, index] : contents.slots) {
    const StateVariable& variable = slots[index].variable;
    tensors.try_emplace(name, variable.whole_type(), [&, index](const ByteSink& sink) {
      if (variable.is_sharded()) call_for(index);
      instance.read_state(variable.name, sink);
    });
  }
  for (const auto& [name, original] : contents.kept) tensors.try_emplace(name, loaded.raw.at(original));
  io::stream_safetensors(path, tensors, metadata_for(record, contents.metadata));
  call_for(slots.size());
}

}  // namespace gradplan::run
