// The registers of an mma follow the PTX ISA's "Matrix Fragments for mma.m16n8k8" and "Matrix Fragments for
// mma.m16n8k16 with floating point type".

#include "codegen/cuda/warp_product.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/IntrinsicsNVPTX.h>

#include <algorithm>

#include "codegen/cuda/archs.h"
#include "codegen/cuda/machine.h"
#include "codegen/llvm/scalar_ops.h"

namespace gradplan::codegen::cuda {
namespace {

using llvm::Value;

// An mma makes 16 rows by 8 columns, from 32 bytes of terms. ldmatrix reads matrices of 8 lines of 16 bytes.
constexpr int64_t kMmaRows = 16;
constexpr int64_t kMatrixLines = 8;
constexpr int64_t kMmaTermBytes = 32;
constexpr int64_t kMmaColumnLanes = 4;
// Without tensor cores, a warp is 4 by 8 threads: each quarter reads one vector of rows and a line of
// columns.
constexpr int64_t kFmaColumnLanes = 8;
// The most multiplications that are written out in a row.
constexpr int64_t kMaxUnrolled = 1024;

Position plus(llvm::IRBuilderBase& builder, const Position& position, Value* more, int64_t factor = 1) {
  Value* scaled = builder.CreateMul(more, builder.getInt32(factor));
  return {position.counter != nullptr ? builder.CreateAdd(position.counter, scaled) : scaled,
          position.offset};
}

std::vector<Value*> read_run(llvm::IRBuilderBase& builder, Value* address, DType dtype, int64_t count) {
  Value* loaded = builder.CreateAlignedLoad(memory_type(builder.getContext(), dtype, count), address,
                                            llvm::Align(count * byte_size(dtype)));
  std::vector<Value*> elements;
  elements.reserve(count);
  for (int64_t i = 0; i < count; ++i)
    elements.push_back(count > 1 ? builder.CreateExtractElement(loaded, i) : loaded);
  return elements;
}

Value* round_to_tf32(llvm::IRBuilderBase& builder, Value* x) {
  const llvm::StringRef arch =
      builder.GetInsertBlock()->getParent()->getFnAttribute("target-cpu").getValueAsString();
  return builder.CreateIntrinsic(
      arch_named(arch).rounds_to_tf32 ? llvm::Intrinsic::nvvm_f2tf32_rn : llvm::Intrinsic::nvvm_f2tf32_rna,
      {x});
}

}  // namespace

WarpProduct::WarpProduct(llvm::IRBuilderBase& builder, Precision precision, DType operands, const Share& rows,
                         const Share& columns)
    : builder_(builder),
      precision_(precision),
      lane_(digit_of(builder, thread_number(builder), 1, kWarpThreads)),
      column_lanes_(precision == Precision::f32 ? kFmaColumnLanes : kMmaColumnLanes) {
  const int64_t row_lanes = kWarpThreads / column_lanes_;
  // Where the positions are contiguous, a thread takes a vector of them.
  const auto run_of = [&](const Share& share, int64_t lanes, int64_t in_mma) {
    if (precision != Precision::f32) return in_mma;
    return share.is_along_terms ? 1 : std::min(kVectorBytes / byte_size(operands), share.count / lanes);
  };
  rows_ =
      spread(rows, row_lanes, digit_of(builder, lane_, column_lanes_, row_lanes), run_of(rows, row_lanes, 1));
  columns_ = spread(columns, column_lanes_, digit_of(builder, lane_, 1, column_lanes_),
                    run_of(columns, column_lanes_, 2));
  Value* zero = emit_constant(builder.getContext(), operands == DType::f64 ? operands : DType::f32, {});
  for (size_t i = 0; i < rows_.positions.size() * columns_.positions.size(); ++i)
    sums_.emplace_back(builder, zero);
}

WarpProduct::Side WarpProduct::spread(const Share& share, int64_t lanes, Value* lane, int64_t run) const {
  Side side{share, {}, run};
  const Position own = plus(builder_, {share.first}, lane, run);
  for (int64_t i = 0; i < share.count / lanes; ++i)
    side.positions.push_back(own + (i / run * run * lanes + i % run));
  return side;
}

void WarpProduct::add(const SharedTile& rows, const SharedTile& columns) {
  const int64_t depth = kMmaTermBytes / byte_size(rows.dtype);
  const int64_t unrolled = precision_ == Precision::f32
                               ? std::clamp(kMaxUnrolled / std::ssize(sums_), depth, rows.terms)
                               : rows.terms;
  const auto add_from = [&](Value* first) {
    if (precision_ == Precision::f32) add_by_fma(rows, columns, {first}, unrolled);
    for (int64_t term = 0; precision_ != Precision::f32 && term < unrolled; term += depth)
      add_by_mma(rows, columns, {first, term});
  };
  unrolled == rows.terms
      ? add_from(nullptr)
      : emit_loop(builder_, builder_.getInt32(0), builder_.getInt32(rows.terms), unrolled, add_from);
}

std::vector<std::vector<Value*>> WarpProduct::read_vectors(const SharedTile& tile, const Side& side,
                                                           const Position& first) {
  const int64_t terms = kVectorBytes / byte_size(tile.dtype);
  std::vector<std::vector<Value*>> values(side.positions.size());
  for (size_t i = 0; i < values.size(); i += side.run) {
    if (tile.is_along_terms)
      values[i] = read_run(builder_, tile.address(builder_, side.positions[i], first), tile.dtype, terms);
    for (int64_t term = 0; !tile.is_along_terms && term < terms; ++term) {
      Value* address = tile.address(builder_, side.positions[i], first + term);
      for (size_t next = i; Value* element : read_run(builder_, address, tile.dtype, side.run))
        values[next++].push_back(element);
    }
  }
  return values;
}

void WarpProduct::add_by_fma(const SharedTile& rows, const SharedTile& columns, const Position& first,
                             int64_t count) {
  const int64_t terms = kVectorBytes / byte_size(rows.dtype);
  std::vector<Value*> sums;
  sums.reserve(sums_.size());
  for (const Variable& sum : sums_) sums.push_back(sum.get());
  for (int64_t done = 0; done < count; done += terms) {
    const auto left = read_vectors(rows, rows_, first + done);
    const auto right = read_vectors(columns, columns_, first + done);
    for (int64_t term = 0; term < terms; ++term) {
      for (size_t i = 0; i < sums.size(); ++i)
        sums[i] = builder_.CreateFMA(left[i / right.size()][term], right[i % right.size()][term], sums[i]);
    }
  }
  for (size_t i = 0; i < sums.size(); ++i) sums_[i].set(sums[i]);
}

std::array<Value*, 4> WarpProduct::read_fragment(const SharedTile& tile, const Position& outer,
                                                 const Position& first, bool is_of_columns) {
  const int64_t half = kVectorBytes / byte_size(tile.dtype);
  const auto [positions_apart, terms_apart] = is_of_columns ? std::pair(2, 1) : std::pair(1, 2);
  std::array<Value*, 4> registers{};
  if (tile.is_along_terms || is_narrow(tile.dtype)) {
    // Each lane names one line of one of the four matrices.
    Value* line = digit_of(builder_, lane_, 1, kMatrixLines);
    Position position =
        plus(builder_, outer, digit_of(builder_, lane_, positions_apart * kMatrixLines, 2), kMatrixLines);
    Position term = plus(builder_, first, digit_of(builder_, lane_, terms_apart * kMatrixLines, 2), half);
    Position& across = tile.is_along_terms ? position : term;
    across = plus(builder_, across, line);
    Value* address = tile.address(builder_, position, term);
    Value* loaded = builder_.CreateIntrinsic(
        tile.is_along_terms ? llvm::Intrinsic::nvvm_ldmatrix_sync_aligned_m8n8_x4_b16
                            : llvm::Intrinsic::nvvm_ldmatrix_sync_aligned_m8n8_x4_trans_b16,
        {address->getType()}, {address});
    for (unsigned i = 0; i < registers.size(); ++i) registers.at(i) = builder_.CreateExtractValue(loaded, i);
  } else {
    // ldmatrix transposes only 16-bit elements.
    const Position position = plus(builder_, outer, digit_of(builder_, lane_, kMmaColumnLanes, kMatrixLines));
    const Position term = plus(builder_, first, digit_of(builder_, lane_, 1, kMmaColumnLanes));
    for (int64_t i = 0; i < std::ssize(registers); ++i) {
      registers.at(i) = builder_.CreateLoad(
          builder_.getInt32Ty(), tile.address(builder_, position + i / positions_apart % 2 * kMatrixLines,
                                              term + i / terms_apart % 2 * half));
    }
  }
  // The mma itself would cut the low bits off, and so shrink every sum.
  for (Value*& each : registers) {
    if (precision_ == Precision::tf32)
      each = round_to_tf32(builder_, builder_.CreateBitCast(each, builder_.getFloatTy()));
    // LLVM types the registers of this one mma.
    if (precision_ == Precision::f16)
      each = builder_.CreateBitCast(each, llvm::FixedVectorType::get(builder_.getHalfTy(), 2));
  }
  return registers;
}

// Two neighbouring mma results lie in a thread's registers as the rows' operand of the next mma does.
void WarpProduct::add(const WarpProduct& values, const SharedTile& columns) {
  llvm::Type* pair = llvm::FixedVectorType::get(builder_.getFloatTy(), 2);
  for (int64_t term = 0; term < values.columns_.share.count; term += kMmaRows) {
    std::vector<std::array<Value*, 4>> left(values.rows().size() / 2);
    for (size_t i = 0; i < 4 * left.size(); ++i) {
      Value* packed = llvm::PoisonValue::get(pair);
      for (size_t half = 0; half < 2; ++half) {
        const Variable& value = values.at(i / 4 * 2 + i % 2, term / kMmaColumnLanes + i % 4 / 2 * 2 + half);
        packed = builder_.CreateInsertElement(packed, value.get(), half);
      }
      left[i / 4].at(i % 4) = builder_.CreateBitCast(
          emit_convert(builder_, packed, DType::f32, columns.dtype),
          precision_ == Precision::f16 ? llvm::FixedVectorType::get(builder_.getHalfTy(), 2)
                                       : static_cast<llvm::Type*>(builder_.getInt32Ty()));
    }
    multiply(left, columns, {nullptr, term});
  }
}

void WarpProduct::add_by_mma(const SharedTile& rows, const SharedTile& columns, const Position& first) {
  std::vector<std::array<Value*, 4>> left;
  for (int64_t row = 0; row < rows_.share.count; row += kMmaRows)
    left.push_back(read_fragment(rows, {rows_.share.first, row}, first, false));
  multiply(left, columns, first);
}

void WarpProduct::multiply(const std::vector<std::array<Value*, 4>>& left, const SharedTile& columns,
                           const Position& first) {
  const llvm::Intrinsic::ID mma =
      precision_ == Precision::bf16  ? llvm::Intrinsic::nvvm_mma_m16n8k16_row_col_bf16
      : precision_ == Precision::f16 ? llvm::Intrinsic::nvvm_mma_m16n8k16_row_col_f32_f32
                                     : llvm::Intrinsic::nvvm_mma_m16n8k8_row_col_tf32;
  std::array<Value*, 4> right{};
  // A thread has two rows and two columns of each mma.
  for (size_t column = 0; column < columns_.positions.size() / 2; ++column) {
    if (column % 2 == 0)
      right = read_fragment(columns, {columns_.share.first, static_cast<int64_t>(column) * kMatrixLines},
                            first, true);
    for (size_t row = 0; row < left.size(); ++row) {
      std::vector<Value*> operands(left[row].begin(), left[row].end());
      operands.insert(operands.end(), {right.at(column % 2 * 2), right.at(column % 2 * 2 + 1)});
      const auto sum = [&](unsigned i) { return at(2 * row + i / 2, 2 * column + i % 2); };
      for (unsigned i = 0; i < 4; ++i) operands.push_back(sum(i).get());
      Value* results = builder_.CreateIntrinsic(mma, operands);
      for (unsigned i = 0; i < 4; ++i) sum(i).set(builder_.CreateExtractValue(results, i));
    }
  }
}

Value* WarpProduct::across_row(Value* value, const std::function<Value*(Value*, Value*)>& combine) const {
  for (int64_t distance = 1; distance < column_lanes_; distance *= 2)
    value = combine(value, exchange(builder_, value, distance));
  return value;
}

Value* WarpProduct::leads_row() const {
  return builder_.CreateIsNull(digit_of(builder_, lane_, 1, column_lanes_));
}

void WarpProduct::store(Value* tile, int64_t pitch, int64_t height, int64_t width) const {
  llvm::Type* type = sums_[0].get()->getType();
  const auto is_within = [&](const Position& position, int64_t bound) {
    return is_below(builder_, position.counter, std::max<int64_t>(bound - position.offset, 0));
  };
  Value* corner =
      builder_.CreateGEP(type, tile, plus(builder_, columns()[0], rows()[0].counter, pitch).counter);
  for (size_t row = 0; row < rows().size(); ++row) {
    for (size_t column = 0; column < columns().size(); column += run()) {
      Value* packed = llvm::PoisonValue::get(llvm::FixedVectorType::get(type, run()));
      for (int64_t i = 0; i < run(); ++i)
        packed = builder_.CreateInsertElement(packed, at(row, column + i).get(), i);
      Value* address =
          builder_.CreateConstGEP1_64(type, corner, rows()[row].offset * pitch + columns()[column].offset);
      emit_if(builder_,
              builder_.CreateAnd(is_within(rows()[row], height), is_within(columns()[column], width)), [&] {
                builder_.CreateAlignedStore(packed, address,
                                            llvm::Align(run() * type->getScalarSizeInBits() / 8));
              });
    }
  }
}

}  // namespace gradplan::codegen::cuda
