#pragma once

#include "frontend/ops/ops.h"

/// Operators that copy elements to other places. The rules of ops.h apply.
namespace gradplan::ops {

/// The elements at these positions along `axis`, which counts from 0.
Value take_positions(Value x, int64_t axis, const Ints& positions);

Value repeat(Value x, const Ints& repeats);
Value repeat_interleave(Value x, int64_t repeats, int64_t dim);
Value flip(Value x, const Ints& dims);
/// No `dims` means the flattened tensor.
Value roll(Value x, const Ints& shifts, const Ints& dims);
Value tril(Value x, int64_t diagonal);
Value triu(Value x, int64_t diagonal);
Value diag_embed(Value x, int64_t offset, int64_t dim1, int64_t dim2);

Value pixel_shuffle(Value x, int64_t factor);
Value pixel_unshuffle(Value x, int64_t factor);
Value channel_shuffle(Value x, int64_t groups);

/// Each list has one entry, or one for each of the two spatial axes.
struct PatchOptions {
  Ints kernel_size;
  Ints dilation;
  Ints padding;
  Ints stride;
};

/// torch.nn.functional.unfold and fold
Value im2col(Value x, const PatchOptions& options);
Value col2im(Value columns, const Ints& output_size, const PatchOptions& options);

}  // namespace gradplan::ops
