#pragma once

#include "frontend/ops/step_state.h"

namespace gradplan::ops {

/// Draws random numbers for one function. Each draw is independent of the others, and of every other call's:
/// it is a function of the state `random.seed` and `random.counter`, which counts the calls that draw.
class Generator {
 public:
  explicit Generator(StepState& state) : state_(state) {}

  /// Uniform in [0, 1), in steps of 2^-24.
  ir::Value rand(const TensorType& type);
  ir::Value randn(const TensorType& type);

 private:
  ir::Value draw(const char* name, const TensorType& type);

  StepState& state_;
  ir::Value seed_;
  ir::Value counter_;
  int64_t draws_ = 0;
};

ir::Value dropout(Generator& generator, ir::Value x, double p, bool training);
/// Drops whole channels of a [batch, channels, ...] tensor.
ir::Value feature_dropout(Generator& generator, ir::Value x, double p, bool training);

}  // namespace gradplan::ops
