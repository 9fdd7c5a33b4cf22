#pragma once

#include "codegen/cuda/shared_tile.h"

namespace gradplan::codegen::cuda {

/// One warp's block of a matrix product, in its threads' registers. Each thread has the sums where some rows
/// meet some columns.
class WarpProduct {
 public:
  /// The warp's share of an operand's outer positions: a multiple of 16 from the i32 `first`.
  struct Share {
    llvm::Value* first = nullptr;
    int64_t count = 0;
    bool is_along_terms = true;  ///< As the operand's tiles are.
  };

  /// Starts at zero.
  WarpProduct(llvm::IRBuilderBase& builder, Precision precision, DType operands, const Share& rows,
              const Share& columns);

  /// Adds the product of the warp's shares of two tiles.
  void add(const SharedTile& rows, const SharedTile& columns);
  /// For 16-bit operands: the same, with another product of the same rows in the place of the first tile.
  void add(const WarpProduct& values, const SharedTile& columns);

  const std::vector<Position>& rows() const { return rows_.positions; }
  const std::vector<Position>& columns() const { return columns_.positions; }
  /// A thread's columns come in runs of this many neighbours.
  int64_t run() const { return columns_.run; }
  const Variable& at(size_t row, size_t column) const { return sums_[row * columns().size() + column]; }

  /// Combines `value` over the threads that have the same rows, and gives each of them the result.
  llvm::Value* across_row(llvm::Value* value,
                          const std::function<llvm::Value*(llvm::Value*, llvm::Value*)>& combine) const;
  /// Whether this thread is the first of those.
  llvm::Value* leads_row() const;

  /// Writes the sums to a tile of the given pitch, as far as its first `height` rows and `width` columns.
  void store(llvm::Value* tile, int64_t pitch, int64_t height, int64_t width) const;

 private:
  struct Side {
    Share share;
    std::vector<Position> positions;
    int64_t run = 1;
  };

  Side spread(const Share& share, int64_t lanes, llvm::Value* lane, int64_t run) const;
  void add_by_fma(const SharedTile& rows, const SharedTile& columns, const Position& first, int64_t count);
  void multiply(const std::vector<std::array<llvm::Value*, 4>>& left, const SharedTile& columns,
                const Position& first);
  void add_by_mma(const SharedTile& rows, const SharedTile& columns, const Position& first);
  /// By position and term, for as many terms as one vector holds.
  std::vector<std::vector<llvm::Value*>> read_vectors(const SharedTile& tile, const Side& side,
                                                      const Position& first);
  /// The four registers of 16 positions by one mma's terms. An mma takes neighbouring registers, so any other
  /// order would cost moves. For rows, the second 8 positions are in the odd ones, and the second half of the
  /// terms in the last two. For columns it is the other way round.
  std::array<llvm::Value*, 4> read_fragment(const SharedTile& tile, const Position& outer,
                                            const Position& first, bool is_of_columns);

  llvm::IRBuilderBase& builder_;
  Precision precision_;
  llvm::Value* lane_;
  int64_t column_lanes_;
  Side rows_;
  Side columns_;
  std::vector<Variable> sums_;
};

}  // namespace gradplan::codegen::cuda
