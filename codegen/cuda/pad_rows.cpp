#include "codegen/cuda/pad_rows.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "codegen/cuda/machine.h"

namespace gradplan::codegen::cuda {
namespace {

// Longer rows can afford more padding: to half a vector of bf16, to a whole one, or to a sector of memory.
constexpr int64_t kShortRowElements = 24;
constexpr int64_t kLongRowElements = 96;

int64_t alignment_for(int64_t length) {
  return length < kShortRowElements  ? kVectorBytes / 2
         : length < kLongRowElements ? kVectorBytes
                                     : 2 * kVectorBytes;
}

/// The innermost axis that has several positions, or kNone.
int64_t row_axis(const Buffer& buffer) {
  const ir::Ints layout = buffer.layout();
  for (const int64_t axis : std::views::reverse(layout)) {
    if (buffer.type.shape[axis] > 1) return axis;
  }
  return kNone;
}

int64_t row_length(const Buffer& buffer) {
  const int64_t axis = row_axis(buffer);
  return axis != kNone ? buffer.type.shape[axis] : 1;
}

void pad(Buffer& buffer) {
  int64_t stride = 1;
  const ir::Ints layout = buffer.layout();
  for (const int64_t axis : std::views::reverse(layout)) {
    const int64_t size = buffer.type.shape[axis];
    buffer.strides[axis] = stride;
    // The narrowest type decides for all, which keeps a product's result and its rounded copy alike.
    stride *= stride == 1 && size > 1 ? round_up(size, alignment_for(size) / byte_size(DType::bf16)) : size;
  }
}

bool has_digits(const Index& index) {
  return std::ranges::any_of(index.terms, [](const Index::Term& term) {
    return term.atom->kind == Expr::Kind::quotient || term.atom->kind == Expr::Kind::remainder;
  });
}

}  // namespace

void pad_rows(Program& program, const std::vector<Stage>& stages) {
  std::set<int64_t> odd_lengths;
  std::set<BufferId> odd_factors;
  std::set<BufferId> reshaped;  // Across rows. Only dense strides put those indices back together.
  for (const Stage& stage : stages) {
    for (const Access& access : accesses(stage)) {
      const Buffer& buffer = program.buffers[access.buffer];
      const int64_t length = row_length(buffer);
      const bool is_odd =
          stage.is<Contraction>() && length * byte_size(buffer.type.dtype) % alignment_for(length) != 0;
      if (is_odd && length >= kShortRowElements) odd_lengths.insert(length);
      // Single elements of f32 can still be copied in the background, but narrow floats cannot.
      if (is_odd && length > 2 && is_narrow(buffer.type.dtype)) odd_factors.insert(access.buffer);
      if (length > 1 && has_digits((*access.indices)[row_axis(buffer)])) reshaped.insert(access.buffer);
    }
  }
  for (BufferId id = 0; id < std::ssize(program.buffers); ++id) {
    Buffer& buffer = program.buffers[id];
    const bool is_ours = buffer.space == plan::Space::arena && !buffer.is_carried && !buffer.is_exchanged;
    if (is_ours && !reshaped.contains(id) &&
        (odd_lengths.contains(row_length(buffer)) || odd_factors.contains(id)))
      pad(buffer);
  }
}

}  // namespace gradplan::codegen::cuda
