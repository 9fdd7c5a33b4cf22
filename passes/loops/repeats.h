#pragma once

#include <optional>
#include <span>

#include "ir/ir.h"
#include "passes/autodiff/grad_inputs.h"

namespace gradplan::passes {

/// A shorter loop stays as it is: it compiles quickly anyway, and its gradient recomputes nothing.
constexpr int64_t kMinRolledTrips = 16;

/// A run of ops that a `scan` could replace. It is described by its second trip, the *model*, which unlike
/// the first uses nothing but what every trip does.
struct Repeat {
  /// A value from outside the model that the model uses.
  struct Input {
    enum class Kind : uint8_t {
      invariant,
      carried,  ///< From the trip before.
      row,      ///< A slice, from before the loop, of one tensor.
      number,   ///< Another scalar from before the loop in each trip, such as the seed of a draw.
    };
    Kind kind = Kind::invariant;
    ir::Values by_trip;
    std::optional<int64_t> axis;  ///< Along which the rows start apart.
  };

  /// A `constant` or a `slice` of the model that is not the same in every trip.
  struct Varying {
    int64_t position = 0;
    std::optional<int64_t> axis;  ///< Along which the slices start apart.
  };

  std::vector<const ir::Op*> ops;  ///< Of every trip, as ir::all_ops() lists them.
  int64_t trips = 0;
  std::vector<Input> inputs;
  std::vector<Varying> varying;

  int64_t period() const { return std::ssize(ops) / trips; }
  const ir::Op& at(int64_t trip, int64_t position) const { return *ops[trip * period() + position]; }
};

/// The repeats among a block's own ops, in order and apart. Their trips have the same ops, types and data
/// flow, wherever in the source they come from. Rolling one changes no value and no gradient.
std::vector<Repeat> find_repeats(const ir::Block& block, const GradInputs& grad_inputs);

}  // namespace gradplan::passes
