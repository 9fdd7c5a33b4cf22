#pragma once

#include "frontend/ops/ops.h"
#include "frontend/ops/step_state.h"

namespace gradplan::ops {

/// Tells apart the draws that have one seed.
enum class Distribution : uint8_t {
  uniform,
  normal,
  bernoulli,
  exponential,
  integer,
  categorical,
  cauchy,
  geometric
};

/// Draws random numbers for one function. Each draw is independent of the others, and of every other call's:
/// it is a function of the state `random.seed` and `random.counter`, which counts the calls that draw.
class Generator {
 public:
  /// While it lives, draws are those of one trip of a loop, whose i64 `number` counts from 0 up to `trips`.
  class Trip {
   public:
    Trip(Generator& generator, Value number, int64_t trips);
    ~Trip() { generator_.trip_ = outer_; }
    Trip(const Trip&) = delete;
    Trip& operator=(const Trip&) = delete;

   private:
    Generator& generator_;
    Value outer_;
  };

  /// While it lives, draws are a function of these i64 scalars, and of no state or earlier draw. An empty
  /// list changes nothing.
  class Seeds {
   public:
    Seeds(Generator& generator, Values seeds);
    ~Seeds() { generator_.seeds_.clear(); }
    Seeds(const Seeds&) = delete;
    Seeds& operator=(const Seeds&) = delete;

   private:
    Generator& generator_;
  };

  explicit Generator(StepState& state) : state_(state) {}

  /// Uniform in [0, 1), in steps of 2^-53 for f64. Other types are rounded from steps of 2^-24.
  ir::Value rand(const TensorType& type);
  ir::Value randn(const TensorType& type);
  /// As rand(), for numbers that become those of another distribution.
  ir::Value rand_for(Distribution distribution, const TensorType& type);

  /// Goes on to the next of the Seeds, where PyTorch would call another random operator.
  void next_seed();

  ir::Builder& builder() const { return state_.builder(); }

 private:
  /// Narrow floats come as f32.
  ir::Value draw(Distribution distribution, const TensorType& type);
  /// These give f32 in steps of 2^-24.
  ir::Value draw_from_state(const Shape& shape);
  ir::Value draw_from_seed(Distribution distribution, const Shape& shape);

  StepState& state_;
  ir::Value seed_;
  ir::Value counter_;
  ir::Value trip_;  ///< Counts through all of the enclosing loops. Null outside any.
  int64_t draws_ = 0;
  Values seeds_;
  size_t seed_index_ = 0;
  int64_t draws_from_seed_ = 0;
};

// A parameter that no distribution has fails the call.

/// In [low, high), once all three are rounded to the type.
Value uniform(Generator& generator, const TensorType& type, const Argument& low, const Argument& high);
/// These four give narrow floats as f32.
Value normal(Generator& generator, const TensorType& type, const Argument& mean, const Argument& deviation);
Value log_normal(Generator& generator, const TensorType& type, const Argument& mean,
                 const Argument& deviation);
Value cauchy(Generator& generator, const TensorType& type, const Argument& median, const Argument& scale);
/// How many trials it takes to succeed. Integers come as f32 too.
Value geometric(Generator& generator, const TensorType& type, const Argument& p);
/// Booleans that hold with these probabilities.
Value bernoulli(Generator& generator, const Shape& shape, const Argument& p);
/// Positive, with a mean of 1 / rate.
Value exponential(Generator& generator, const TensorType& type, const Argument& rate);
/// Whole numbers in [low, high), also if the type has to round them.
Value randint(Generator& generator, const TensorType& type, int64_t low, int64_t high);
Value randperm(Generator& generator, int64_t n);
/// Positions along the last axis of `weights`.
Value multinomial(Generator& generator, Value weights, int64_t samples, bool replacement);

Value dropout(Generator& generator, Value x, double p, bool training);
/// Drops whole channels of a [batch, channels, ...] tensor.
Value feature_dropout(Generator& generator, Value x, double p, bool training);
/// These keep the mean and variance of SELU's outputs.
Value alpha_dropout(Generator& generator, Value x, double p, bool training);
Value feature_alpha_dropout(Generator& generator, Value x, double p, bool training);
Value rrelu(Generator& generator, Value x, double lower, double upper, bool training);

}  // namespace gradplan::ops
