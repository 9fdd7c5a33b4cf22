#pragma once

#include <functional>
#include <optional>

#include "ir/builder.h"

namespace gradplan::ir {

/// Rebuilds a function op by op. It keeps the old ops alive until it is destroyed, and carries their
/// locations and names over to what replaces them.
class Rewriter {
 public:
  /// Gives the values that replace an old op's results, built on `operands`, or nothing to keep the op.
  using Rule = std::function<std::optional<Values>(Rewriter&, const Op& old, const Values& operands)>;

  explicit Rewriter(Function& function);

  const Block& old_body() const { return old_body_; }
  Builder& builder() { return builder_; }

  /// The new value that stands for an old one.
  Value operator[](Value old) const { return replacements_.at(old); }
  Values operands_of(const Op& old) const;
  void replace(Value old, Value replacement) { replacements_[old] = replacement; }

  /// Appends what `rule` makes of an old op, or else a copy of it.
  void rewrite(const Op& old, const Rule& rule = {});
  /// Does the same for the ops in an old op's region, and gives the values that it yields.
  Values rewrite_region(const Op& old, const Rule& rule = {});

 private:
  Block old_body_;
  Builder builder_;
  ValueMap<Value> replacements_;
};

/// Rewrites every op of `function` by `rule`, then removes what is dead.
void rewrite(Function& function, const Rewriter::Rule& rule);

/// Removes the ops, inputs included, that no effect depends on.
void remove_dead_ops(Function& function);

}  // namespace gradplan::ir
