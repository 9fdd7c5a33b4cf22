#pragma once

#include <unordered_map>
#include <vector>

#include "ir/ir.h"
#include "passes/padding/fitter.h"

namespace gradplan::passes {

/// Throws the UserError that says why `op` must have exact shapes.
[[noreturn]] void refuse_padding(const ir::Op& op, std::string_view reason);

/// One function at several sizes, op beside op. Its methods take the ops and values of the first.
class Samples {
 public:
  /// Throws UserError if the functions differ in more than shapes and attributes.
  explicit Samples(const std::vector<ir::Function*>& functions);

  size_t count() const { return count_; }
  /// The op in each sample.
  const std::vector<const ir::Op*>& peers(const ir::Op& op) const { return peers_.at(&op); }

  Series length(ir::Value value, int64_t axis) const;
  /// Whether any of its shapes does.
  bool varies(ir::Value value) const;
  bool has_varying_shapes(const ir::Op& op) const;
  bool varies(const ir::Op& op, std::string_view attribute) const;
  /// An integer attribute, or with `index`, an element of a list.
  Series attribute(const ir::Op& op, std::string_view name, int64_t index = -1) const;

 private:
  size_t count_;
  std::unordered_map<const ir::Op*, std::vector<const ir::Op*>> peers_;
};

}  // namespace gradplan::passes
