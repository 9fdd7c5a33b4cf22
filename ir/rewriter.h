#pragma once

#include <functional>
#include <optional>

#include "ir/builder.h"

namespace gradplan::ir {

/// Copies ops one by one, or builds others in their place, and carries their locations and names over.
class Rewriter {
 public:
  /// Gives the values that replace an old op's results, built on `operands`, or nothing to keep the op. A
  /// result that nothing will use may be null.
  using Rule = std::function<std::optional<Values>(Rewriter&, const Op& old, const Values& operands)>;

  /// Rebuilds a whole function. The old ops live until the rewriter is destroyed.
  explicit Rewriter(Function& function);
  /// Copies ops within the builder's function. A value that has not been replaced stands for itself.
  explicit Rewriter(Builder& builder) : builder_(builder) {}

  const Block& old_body() const { return old_body_; }
  Builder& builder() { return builder_; }

  /// The new value that stands for an old one.
  Value operator[](Value old) const;
  Values operands_of(const Op& old) const;
  void replace(Value old, Value replacement) { replacements_[old] = replacement; }

  /// Appends what `rule` makes of an old op, or else a copy of it.
  void rewrite(const Op& old, const Rule& rule = {});
  /// Appends a copy of an old op, with `rule` applied in its regions.
  Values copy(const Op& old, const Values& operands, const Rule& rule = {});
  /// Rewrites a region's ops at the builder's position, and gives the values that it yields. Its first
  /// arguments become `arguments`, and any others are copied.
  Values rewrite_region(const Block& region, const Values& arguments = {}, const Rule& rule = {});

 private:
  Block old_body_;
  std::optional<Builder> own_builder_;
  Builder& builder_;
  ValueMap<Value> replacements_;
};

/// Rewrites every op of `function` by `rule`, then removes what is dead.
void rewrite(Function& function, const Rewriter::Rule& rule);

std::unique_ptr<Function> clone(const Function& function);

/// Removes the ops, inputs included, that no effect depends on.
void remove_dead_ops(Function& function);

/// Whether the op must be kept even if nothing uses its results.
bool has_effect(const Op& op);

}  // namespace gradplan::ir
