#pragma once

#include "codegen/llvm/point_emitter.h"

/// The parts of a scatter and a sort that every target shares. A target supplies the loops over the parallel
/// axes.
namespace gradplan::codegen {

/// The vector lanes or threads that go through one line together.
class Team {
 public:
  /// Gives an i1 for each of the emitter's lanes.
  using Test = std::function<llvm::Value*(PointEmitter&)>;
  using Visit = std::function<void(llvm::Value* position)>;

  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  virtual ~Team() = default;

  /// Visits, in order, the terms of the line through `point` that pass `test`. Several are tested before the
  /// first of them is visited.
  virtual void sift(const Point& point, const Test& test, const Visit& visit) = 0;
  /// Runs `body` in one thread, the leader.
  virtual void lead(const std::function<void()>& body) { body(); }
  /// The leader's `value`.
  virtual llvm::Value* agree(llvm::Value* value) { return value; }
};

/// A signed integer that is ordered as `x` is in an ascending sort.
llvm::Value* sort_key(llvm::IRBuilderBase& builder, llvm::Value* x, DType dtype);

/// Visits `first` plus the place of each bit that is set in the integer `bits`, from the lowest.
void for_each_bit(llvm::IRBuilderBase& builder, llvm::Value* bits, llvm::Value* first,
                  const Team::Visit& visit);

/// For each term of the line through `point` whose destination is among the tile's `extent` positions, moves
/// `point` to the term and its destination, and runs `body`. With several `shares`, only positions whose
/// remainder is the i64 `share` count.
void for_each_owned_term(TileContext& context, const Stage& scatter, Team& team, Point& point, int64_t extent,
                         const std::function<void()>& body, int64_t shares = 1, llvm::Value* share = nullptr);

/// Combines the terms at `point` into their results. All lanes have one destination.
void emit_update(TileContext& context, const Stage& scatter, const Point& point, Lanes lanes = {});

/// Sorts the line through `point`, in time n log k for the first k of n terms, with no memory but the result.
void emit_sort(TileContext& context, const Stage& sort, Team& team, const Point& point);

}  // namespace gradplan::codegen
