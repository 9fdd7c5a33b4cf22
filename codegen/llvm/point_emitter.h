#pragma once

#include <unordered_map>

#include "codegen/llvm/tile_emitter.h"

namespace gradplan::codegen {

/// A position along an axis, from the tile's origin: the sum of two integers, which may be null, and a
/// constant.
struct Position {
  llvm::Value* counter = nullptr;
  int64_t offset = 0;
  /// The part that changes in a loop in which `counter` does not, so that the rest can leave that loop.
  llvm::Value* step = nullptr;

  Position operator+(int64_t more) const { return {counter, offset + more, step}; }
};

/// One for each axis of a stage.
using Point = std::vector<Position>;

/// `lanes` neighbouring positions along `axis`, in a loop that takes `width` at a time.
struct Lanes {
  int64_t axis = kNone;
  int64_t lanes = 1;
  int64_t width = 1;
};

/// Emits a stage's expressions at one point, or at one vector of points, each once. What is the same in every
/// lane stays a scalar, so that it is computed once and can move out of loops.
class PointEmitter {
 public:
  PointEmitter(TileContext& context, const Stage& stage, Point point, Lanes lanes = {});

  /// The value in every lane.
  llvm::Value* value(const Expr* expr) { return widen(narrow_value(expr)); }
  /// Gives an expression that has been computed elsewhere its value.
  void define(const Expr* expr, llvm::Value* value) { values_[expr] = value; }
  /// The first lane's value: an i32 if the context allows and it fits, and else an i64.
  llvm::Value* index(const Index& index);
  /// Writes a value for every lane to the store's place.
  void store(const Store& store, llvm::Value* value);
  /// The first lane's element.
  llvm::Value* pointer(BufferId buffer, const Indices& indices);

  /// Computes every store's value, then does the plain stores. Gives the terms of the reductions, in order.
  std::vector<llvm::Value*> run();

 private:
  /// A scalar if it is the same in every lane.
  llvm::Value* narrow_value(const Expr* expr);
  llvm::Value* compute(const Expr* expr);
  llvm::Value* widen(llvm::Value* value);
  llvm::Value* load(const Expr* load);
  llvm::Value* load_at(const Expr* load, llvm::Value* mask);

  using Terms = std::vector<std::pair<llvm::Value*, int64_t>>;  ///< Factors and their coefficients.
  struct Sum {
    Terms terms;
    Terms steps;
    int64_t constant = 0;
  };
  Sum terms_of(const Index& index);
  llvm::Value* sum_of(const Terms& terms, bool wraps);
  /// How many of the open loops a value needs.
  int64_t depth_of(llvm::Value* value) const;

  std::optional<int64_t> stride(const Index& index) const;
  /// An i32 or an i64, and a vector unless it is the same in every lane.
  llvm::Value* all_lanes(const Index& index);
  llvm::Value* atom_value(const Expr* atom, llvm::Value* operand);
  llvm::Value* lane_pointers(BufferId buffer, const Indices& indices);

  TileContext& context_;
  const Stage& stage_;
  Point point_;
  Lanes lanes_;
  std::unordered_map<const Expr*, llvm::Value*> values_;
};

}  // namespace gradplan::codegen
