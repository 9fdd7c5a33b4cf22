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
  void replace(Value old, Value replacement);

  /// Appends what `rule` makes of an old op, or else a copy of it.
  void rewrite(const Op& old, const Rule& rule = {});
  /// The same for the op at `position` of the old body, but in place of a copy it appends that very op, and
  /// leaves a null. That is several times faster. The op's operands become new values, so from then on no
  /// rule may follow them as the old program's. It is only for an op that is rewritten once.
  void move(size_t position, const Rule& rule = {});
  /// Appends a copy of an old op, with `rule` applied in its regions.
  Values copy(const Op& old, const Values& operands, const Rule& rule = {});
  /// Rewrites a region's ops at the builder's position, and gives the values that it yields. Its first
  /// arguments become `arguments`, and any others are copied.
  Values rewrite_region(const Block& region, const Values& arguments = {}, const Rule& rule = {});

 private:
  void replace_results(const Op& old, const Values& results);
  void update_operands(Op& op) const;

  Block old_body_;
  std::optional<Builder> own_builder_;
  Builder& builder_;
  // An array by id is faster, but only a rewriter of a whole function can afford to make one.
  std::vector<std::optional<Value>> replacements_by_id_;
  ValueMap<Value> replacements_;
  bool has_moved_ops_ = false;  ///< Their results stand for themselves.
};

/// Rewrites every op of `function` by `rule`, then removes what is dead.
void rewrite(Function& function, const Rewriter::Rule& rule);

/// The same by Rewriter::move(), for a rule that looks at no old op but the one that it is given.
void rewrite_in_place(Function& function, const Rewriter::Rule& rule, const Builder::Folder& folder = {});

std::unique_ptr<Function> clone(const Function& function);

/// Removes the ops, inputs included, that no effect depends on, and gives the others new ids.
void remove_dead_ops(Function& function);

/// Whether the op stays even if nothing uses its results: it is pinned, or holds a check.
bool must_keep(const Op& op);

/// Whether the op is a data check, or runs one in a region.
bool holds_check(const Op& op);

}  // namespace gradplan::ir
