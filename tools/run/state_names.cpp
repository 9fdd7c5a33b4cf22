#include "tools/run/state_names.h"

#include <algorithm>
#include <array>

namespace gradplan::run {
namespace {

using Names = std::vector<std::string>;

/// PyTorch's DataParallel and torch.compile wrappers put these on every name.
constexpr std::array kPrefixes{"", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."};

struct Match {
  std::string prefix;
  Names holders;
  bool is_tied = false;  ///< The holder has none of the slot's names.
};

Match match(const plan::StateSlot& slot, const io::TensorFile& file) {
  Names names = slot.aliases;
  names.insert(names.begin(), slot.variable.name);
  for (const std::string prefix : kPrefixes) {
    Match found{prefix};
    for (const std::string& name : names) {
      if (file.raw.contains(prefix + name)) found.holders.push_back(prefix + name);
    }
    if (!found.holders.empty()) return found;
    // Of tied weights safetensors.torch.save_model writes one, and notes its name under each of the others'.
    for (const std::string& name : names) {
      const auto tie = file.metadata.find(prefix + name);
      if (tie != file.metadata.end() && file.raw.contains(tie->second)) return {prefix, {tie->second}, true};
    }
  }
  return {};
}

/// Fills a StateContents, and follows where each tensor of the loaded file goes.
class Arrangement {
 public:
  Arrangement(const io::TensorFile& loaded, bool keeps_names) : loaded_(loaded), keeps_names_(keeps_names) {}

  void add_slot(size_t index, const std::string& own_name, const Match& found) {
    if (!keeps_names_ && !found.prefix.empty()) prefix_ = found.prefix;
    Names names;
    for (const std::string& holder : found.holders) {
      if (moved_.contains(holder)) continue;  // The file ties what the plan trains apart.
      names.push_back(moved_[holder] = spelled(holder));
    }
    if (names.empty()) {
      names.push_back(spelled(found.prefix + own_name));
    } else if (!keeps_names_ && std::ranges::count(names, own_name) == 0) {
      contents_.metadata[names[0]] = own_name;
      names[0] = moved_[found.holders[0]] = own_name;
    }
    for (const std::string& name : names) contents_.slots[name] = index;
  }

  StateContents finish() {
    for (const auto& [name, tensor] : loaded_.raw) {
      if (moved_.contains(name)) continue;
      const bool is_taken = contents_.slots.contains(spelled(name)) || loaded_.raw.contains(spelled(name));
      contents_.kept[moved_[name] = is_taken ? name : spelled(name)] = name;
    }
    for (const auto& [key, value] : loaded_.metadata) {
      if (!moved_.contains(value) || loaded_.raw.contains(key)) {
        contents_.metadata[key] = value;
      } else if (!contents_.slots.contains(spelled(key))) {
        contents_.metadata[spelled(key)] = moved_.at(value);
      }
    }
    return std::move(contents_);
  }

 private:
  std::string spelled(const std::string& name) const {
    return name.starts_with(prefix_) ? name.substr(prefix_.size()) : name;
  }

  const io::TensorFile& loaded_;
  bool keeps_names_;
  std::string prefix_;                        ///< The one to take off.
  std::map<std::string, std::string> moved_;  ///< The new name of each loaded tensor that has its place.
  StateContents contents_;
};

}  // namespace

bool is_saved(const StateVariable& variable) {
  return variable.role != StateRole::seed && variable.role != StateRole::hyperparameter;
}

Names holders_of(const plan::StateSlot& slot, const io::TensorFile& file) {
  return match(slot, file).holders;
}

StateContents contents_for(const plan::Plan& plan, const io::TensorFile& loaded, bool keeps_names) {
  Arrangement arrangement(loaded, keeps_names);
  // A slot that has a tensor's own name has the first claim on it.
  for (const bool tied : {false, true}) {
    for (size_t index = 0; index < plan.state.size(); ++index) {
      const plan::StateSlot& slot = plan.state[index];
      const Match found = match(slot, loaded);
      if (is_saved(slot.variable) && found.is_tied == tied)
        arrangement.add_slot(index, slot.variable.name, found);
    }
  }
  return arrangement.finish();
}

}  // namespace gradplan::run
