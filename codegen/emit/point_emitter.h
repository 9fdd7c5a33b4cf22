#pragma once

#include <unordered_map>

#include "codegen/emit/tile_emitter.h"

namespace gradplan::codegen {

/// A position along an axis, from the tile's origin: a loop's counter (an i64, or null) plus a constant.
struct Position {
  llvm::Value* counter = nullptr;
  int64_t offset = 0;

  Position operator+(int64_t more) const { return {counter, offset + more}; }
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

  std::optional<int64_t> stride(const Index& index) const;
  /// An i64.
  llvm::Value* first_lane(const Index& index);
  /// An i64 if it is the same in every lane, and else a vector of i32 or i64.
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
