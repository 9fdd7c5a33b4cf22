#pragma once

#include "passes/fusion/storage.h"

namespace gradplan::passes {

/// The f32 activations, and their gradients, to round to bf16 so that they take half the memory: the large
/// stored ones that torch.autocast would have in bf16, given that `products` are. Autocast's type follows the
/// operands' through arithmetic, activations, pooling and batch norms. It is f32 wherever a parameter, an
/// example's statistic, an exponential or a logarithm takes part.
ValueSet choose_narrow_values(const ir::Function& function, const ValueSet& products,
                              const TargetTraits& traits);

}  // namespace gradplan::passes
