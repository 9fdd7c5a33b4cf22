#pragma once

#include <map>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/io/tensor_file.h"

/// Which tensor of a state file is which of a plan's state. The names differ where a wrapper has put a prefix
/// on them, and where a tied weight has several.
namespace gradplan::run {

/// The seed and the hyperparameters come from the command line, and are noted in the metadata.
bool is_saved(const StateVariable& variable);

/// The names of the file's tensors that hold a slot: none, one or, for a tied weight, several.
std::vector<std::string> holders_of(const plan::StateSlot& slot, const io::TensorFile& file);

/// What a state file is to hold, by name.
struct StateContents {
  std::map<std::string, size_t> slots;      ///< Positions in Plan::state.
  std::map<std::string, std::string> kept;  ///< Tensors of the loaded file that the plan has no use for.
  io::Metadata metadata;
};

/// The plan's state, and all else that `loaded` holds. With `keeps_names` the tensors are called as they are
/// there, and otherwise as in the plan.
StateContents contents_for(const plan::Plan& plan, const io::TensorFile& loaded, bool keeps_names);

}  // namespace gradplan::run
