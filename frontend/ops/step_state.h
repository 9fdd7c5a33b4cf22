#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "ir/builder.h"

namespace gradplan::ops {

/// Lets one function treat the module's state as variables. However often each is used, the function reads
/// and writes it at most once, and outside any region, as the IR requires.
class StepState {
 public:
  StepState(ir::Module& module, ir::Builder& builder) : module_(module), builder_(builder) {}

  ir::Builder& builder() const { return builder_; }
  const ir::Module& module() const { return module_; }

  /// The module's variable of that name, or null. Unlike Module::find_state(), it takes constant time.
  const StateVariable* find(const std::string& name);

  /// Adds the variable to the module unless it is there, and gives its latest value. Throws UserError if
  /// other state has its name.
  ir::Value declare(const StateVariable& variable);

  /// The value at the start of the call.
  ir::Value initial(const std::string& name) { return slot(name).initial; }
  ir::Value latest(const std::string& name) { return slot(name).latest; }
  void assign(const std::string& name, ir::Value value);
  /// A count, from which assigned_since() tells what has been assigned.
  size_t assignments() const { return assignments_; }
  std::vector<std::string> assigned_since(size_t count) const;
  /// Adds one to this integer at the end of the call.
  void count_calls(const std::string& name);

  /// Writes what was assigned. Call it once, last.
  void commit();

 private:
  struct Slot {
    ir::Value initial;
    ir::Value latest;
    Location assigned_at;
    size_t assignment = 0;  ///< The count just after the last one.
    bool counts_calls = false;
  };

  Slot& slot(const std::string& name);

  ir::Module& module_;
  ir::Builder& builder_;
  std::map<std::string, Slot> slots_;
  size_t assignments_ = 0;
  /// In the module's state, which only grows.
  std::unordered_map<std::string, size_t> positions_;
  size_t indexed_ = 0;
};

}  // namespace gradplan::ops
