#pragma once

#include <array>

#include "codegen/kernel/kernel.h"

/// The bf16 dot instruction adds two products to each lane, from two factors in each half of 32 bits. Any two
/// terms will do, so those of a pair lie half an axis apart, and packing them takes no shuffle.
namespace gradplan::codegen::cpu {

/// For each operand, the load of a pair's second factor. Both are null if the terms are not paired.
using SecondFactors = std::array<const Expr*, 2>;

/// If the contraction has two bf16 operands and a reduced axis that suits, halves that axis. The operands
/// then load the first factors, until they are packed.
SecondFactors pair_terms(Program& program, Stage& contraction);

/// What a packed operand holds for a load: an i32 with it and `second`, or else its value in f32 or f64.
const Expr* packed_element(ExprPool& pool, const Expr* load, const Expr* second);

}  // namespace gradplan::codegen::cpu
