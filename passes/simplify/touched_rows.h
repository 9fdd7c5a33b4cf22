#pragma once

#include "ir/ir.h"
#include "passes/target_traits.h"

namespace gradplan::passes {

/// Where a large table's new value differs from its old one only in the few rows that some scatters name, as
/// an embedding's does under SGD, Adagrad or SparseAdam, this computes and writes those rows alone. A row's
/// terms are still summed first and in order. A sum or a gather of such a gradient also takes only those
/// rows. Needs committed IR.
void compute_touched_rows(ir::Function& function, const TargetTraits& traits);

}  // namespace gradplan::passes
