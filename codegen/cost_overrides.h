#pragma once

#include <map>
#include <string>

#include "passes/target_traits.h"

namespace gradplan::codegen {

/// Hands CompileOptions::costs to the fields that they name.
class CostOverrides {
 public:
  explicit CostOverrides(std::map<std::string, double> costs) : left_(std::move(costs)) {}

  template <class Field>
  void apply(const std::string& name, Field& field) {
    if (const auto node = left_.extract(name)) field = static_cast<Field>(node.mapped());
  }
  void apply(passes::TargetTraits& traits);
  /// Throws UserError for a name that no field took.
  void check_all_applied() const;

 private:
  std::map<std::string, double> left_;
};

}  // namespace gradplan::codegen
