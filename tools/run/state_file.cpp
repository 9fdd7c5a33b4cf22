#include "tools/run/state_file.h"

#include <fmt/format.h>

#include <limits>
#include <set>

#include "runtime/base/units.h"
#include "runtime/initializer.h"
#include "support/parse_number.h"
#include "support/suggest.h"
#include "tools/run/progress.h"

namespace gradplan::run {
namespace {

constexpr uint64_t kFormatVersion = 1;
constexpr const char* kVersionKey = "gradplan_state_format";
constexpr std::string_view kHyperparameterPrefix = "hyperparameter.";
/// Leaves room to count on.
constexpr uint64_t kMaxCount = uint64_t{1} << 62;

using Names = std::vector<std::string>;

/// The seed and the hyperparameters come from the command line, and are noted in the metadata.
bool is_saved(const StateVariable& variable) {
  return variable.role != StateRole::seed && variable.role != StateRole::hyperparameter;
}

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

/// PyTorch's DataParallel and torch.compile wrappers put a prefix on every name.
std::string name_in_file(const io::TensorFile& file, const std::string& name) {
  for (const char* prefix : {"", "module.", "_orig_mod."}) {
    if (file.tensors.contains(prefix + name)) return prefix + name;
  }
  return name;
}

io::ElementSource elements_of(const io::StoredTensor& stored, DType dtype) {
  return [&stored, dtype](int64_t first, std::span<std::byte> bytes) {
    const int64_t count = std::ssize(bytes) / byte_size(dtype);
    stored.read(first, count, dtype, bytes.data());
    stored.data.part(first * stored.encoding.bytes, count * stored.encoding.bytes).evict();
  };
}

}  // namespace

RunRecord read_record(const io::TensorFile& file) {
  RunRecord record;
  if (!file.metadata.contains(kVersionKey)) return record;
  const auto text = [&](const std::string& key) {
    user_check(file.metadata.contains(key), "'{}' is damaged: its metadata has no '{}'", file.path, key);
    return file.metadata.at(key);
  };
  const auto number = [&](const std::string& key, uint64_t highest = kMaxCount) {
    const auto value = parse_number<uint64_t>(text(key));
    user_check(value && *value <= highest, "'{}' is damaged: its '{}' is '{}'", file.path, key, text(key));
    return *value;
  };
  user_check(
      number(kVersionKey) <= kFormatVersion,
      "'{}' has state format version {}, and this gradplan reads up to version {}: use a newer gradplan",
      file.path, number(kVersionKey), kFormatVersion);
  record.position.step = number("step");
  record.position.epoch = number("epoch");
  record.position.row = number("data.row");
  record.seed = number("seed", std::numeric_limits<uint64_t>::max());
  record.data = {text("data.entry"), text("data.fingerprint"), text("data.order")};
  for (const auto& [key, value] : file.metadata) {
    if (key.starts_with(kHyperparameterPrefix))
      record.hyperparameters[key.substr(kHyperparameterPrefix.size())] = value;
  }
  return record;
}

void load_state(const io::TensorFile& file, bool partial, runtime::Instance& instance) {
  user_check(!file.tensors.contains(""), "'{}' is not a safetensors file, as --state needs", file.path);
  const Names names = file.names();
  std::set<std::string> unused(names.begin(), names.end());
  Names missing;
  Names kept;
  Names fresh_optimizer_state;
  bool has_optimizer_state = false;
  for (const auto& [variable, strides, initial] : instance.plan().state) {
    if (!is_saved(variable)) continue;
    const auto found = file.tensors.find(name_in_file(file, variable.name));
    if (found == file.tensors.end()) {
      // PyTorch's state_dict leaves out some tensors that a model reads, such as buffers that are not
      // persistent.
      if (variable.role == StateRole::buffer && !initial.view.empty()) {
        kept.push_back(variable.name);
      } else if (!may_start_fresh(variable)) {
        missing.push_back(variable.name);
      }
      if (variable.role != StateRole::optimizer) continue;
      fresh_optimizer_state.push_back(variable.name);
      // What a plan was saved with belongs to other weights.
      if (!initial.view.empty()) instance.write_state(variable.name, runtime::initial_elements(variable, 0));
      continue;
    }
    const io::StoredTensor& stored = found->second;
    user_check(stored.shape == variable.whole_type().shape, "{} has the shape {}, but the plan's is {}",
               stored.origin, to_string(stored.shape), to_string(variable.whole_type().shape));
    instance.write_state(variable.name, elements_of(stored, variable.type.dtype));
    unused.erase(found->first);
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
    note(fmt::format("the plan has no use for {} of '{}': {}", counted(std::ssize(extra), "tensor"),
                     file.path, first_few(extra)));
  }
}

void save_state(const std::string& path, runtime::Instance& instance, const RunRecord& record,
                const Team& team) {
  const std::vector<plan::StateSlot>& slots = instance.plan().state;
  // The file decides the order, so the leader calls for each sharded slot when it gets there.
  const auto call_for = [&](size_t index) {
    if (team.communicator()) team.communicator()->broadcast(std::as_writable_bytes(std::span(&index, 1)), 0);
    return index;
  };
  if (!team.is_leader()) {
    for (size_t index = call_for(0); index < slots.size(); index = call_for(0))
      instance.read_state(slots[index].variable.name, [](std::span<const std::byte>) {});
    return;
  }
  std::map<std::string, io::StreamedTensor> tensors;
  for (size_t index = 0; index < slots.size(); ++index) {
    const StateVariable& variable = slots[index].variable;
    if (!is_saved(variable)) continue;
    tensors[variable.name] = {variable.whole_type(), [&, index](const ByteSink& sink) {
                                if (variable.is_sharded()) call_for(index);
                                instance.read_state(variable.name, sink);
                              }};
  }
  io::Metadata metadata{
      {kVersionKey, std::to_string(kFormatVersion)},     {"step", std::to_string(record.position.step)},
      {"epoch", std::to_string(record.position.epoch)},  {"seed", std::to_string(record.seed)},
      {"data.row", std::to_string(record.position.row)}, {"data.entry", record.data.entry},
      {"data.fingerprint", record.data.fingerprint},     {"data.order", record.data.order}};
  for (const auto& [name, value] : record.hyperparameters)
    metadata[std::string(kHyperparameterPrefix) + name] = value;
  io::stream_safetensors(path, tensors, metadata);
  call_for(slots.size());
}

}  // namespace gradplan::run
