#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <unordered_map>

#include "codegen/kernel/index.h"
#include "ir/op_def.h"

namespace gradplan::codegen {

/// A buffer's place in Program::buffers.
using BufferId = int64_t;

/// A scalar at one point of a stage. Equal expressions are one object.
struct Expr {
  enum class Kind : uint8_t {
    // The atoms of an Index.
    axis,       ///< The position along the stage's axis `number`.
    origin,     ///< Where the current tile starts on the kernel's grid axis `number`.
    quotient,   ///< indices[0] / number, rounded down.
    remainder,  ///< indices[0] mod number, never negative.
    bounded,    ///< operands[0], an i32 or i64 that is known to be in `range`.

    constant,
    index,     ///< The value of indices[0].
    in_range,  ///< 0 <= indices[0] < number
    load,      ///< Buffer `number` at `indices`. With a guard as its operand, zero where that is false.
    apply,     ///< The elementwise `op` on `operands`.
  };

  Kind kind = Kind::constant;
  DType dtype = DType::i64;
  int64_t number = 0;
  Range range;
  ir::Scalar value;
  const ir::OpDef* op = nullptr;
  std::vector<const Expr*> operands;
  Indices indices;
  int64_t id = 0;  ///< The order of creation, which unlike the address is the same in every run.

  const Expr* guard() const { return operands.empty() ? nullptr : operands[0]; }
};

/// Owns expressions, and simplifies them as they are built.
class ExprPool {
 public:
  Index axis(int64_t number, int64_t extent);
  Index origin(int64_t number, int64_t last);
  Index quotient(const Index& index, int64_t divisor);
  Index remainder(const Index& index, int64_t divisor);
  Index bounded(const Expr* value, Range range);
  /// sum(indices * strides), with quotients and remainders put back together where they can be.
  Index dot(const Indices& indices, const ir::Ints& strides);

  const Expr* constant(DType dtype, ir::Scalar value);
  const Expr* zero(DType dtype) { return constant(dtype, {}); }
  const Expr* truth(bool value) { return constant(DType::boolean, {.integer = value ? 1 : 0}); }
  const Expr* index(const Index& index, DType dtype);
  const Expr* in_range(const Index& index, int64_t bound);
  /// `guard` may be null.
  const Expr* load(BufferId buffer, DType dtype, Indices indices, const Expr* guard = nullptr);
  const Expr* apply(const ir::OpDef& op, DType dtype, std::vector<const Expr*> operands);

 private:
  const Expr* intern(Expr expr);

  std::deque<Expr> exprs_;
  /// An open hash table of them, with their hashes.
  std::vector<std::pair<size_t, const Expr*>> table_;
};

/// Rebuilds expressions with some axes and loads replaced.
class Substitution {
 public:
  explicit Substitution(ExprPool& pool) : pool_(pool) {}

  /// What each axis becomes, by number. Empty leaves them as they are.
  Indices axes;
  /// Sees each rebuilt load, and gives it or its replacement.
  std::function<const Expr*(const Expr*)> on_load;
  /// If set, the expressions come from another program, and this gives each of its buffers' number here.
  std::function<BufferId(BufferId)> foreign_buffer;

  const Expr* operator()(const Expr* expr);
  Index operator()(const Index& index);
  Indices operator()(const Indices& indices);

 private:
  const Expr* rebuild(const Expr* expr);
  Index rebuild_atom(const Expr* atom);

  ExprPool& pool_;
  std::unordered_map<const Expr*, const Expr*> done_;
};

/// Collects the expressions that some roots depend on, each once, operands first.
class ExprList {
 public:
  void add(const Expr* expr);
  void add(const Index& index);
  const std::vector<const Expr*>& exprs() const& { return exprs_; }
  std::vector<const Expr*> exprs() && { return std::move(exprs_); }

 private:
  bool is_new(const Expr* expr);

  /// An open hash table. Lists are built so often that a node for each entry would take most of their time.
  std::vector<const Expr*> seen_;
  size_t seen_count_ = 0;
  std::vector<const Expr*> exprs_;
};

/// Whether `expr` changes along the axis with this number.
bool depends_on_axis(const Expr* expr, int64_t axis);
bool depends_on_axis(const Index& index, int64_t axis);

}  // namespace gradplan::codegen
