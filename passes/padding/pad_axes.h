#pragma once

#include <string>
#include <vector>

#include "ir/ir.h"
#include "passes/padding/fitter.h"
#include "passes/settings.h"

namespace gradplan::passes {

struct VaryingSize {
  std::string name;   ///< Of the i64 scalar input that gives it.
  Series series;      ///< Its value in each sample.
  int64_t after = 0;  ///< The pause that it arrives after.
};

/// An axis of an input or an output that varies.
struct PaddedPort {
  std::string name;
  bool is_output = false;
  int64_t axis = 0;
  Formula length;
};

struct PaddedFunction {
  std::unique_ptr<ir::Function> function;  ///< The sizes are its last inputs.
  std::vector<PaddedPort> ports;
};

class TooFewSamples : public UserError {
 public:
  TooFewSamples(const Location& location, ir::Ints sizes)
      : UserError(location, "several formulas of the sizes fit a length here"), wanted(std::move(sizes)) {}

  ir::Ints wanted;  ///< The sizes of one that would tell them apart.
};

/// Throws UserError unless the module's functions have the same ops, as pad_axes() needs.
void compare_samples(const ir::Module& samples, const Settings& settings);

/// From a module's functions, which are one at several sizes, makes one that serves every size from the
/// samples' least up to the first sample's, which are the *bounds*. Its shapes are those at the bounds. The
/// elements of an input or an output lie at the start of each axis, and the padding behind them may hold
/// anything. The result's gradients are taken. Throws UserError if an op needs exact shapes.
PaddedFunction pad_axes(const ir::Module& samples, const std::vector<VaryingSize>& sizes,
                        const Settings& settings);

}  // namespace gradplan::passes
