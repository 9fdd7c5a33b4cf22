#pragma once

#include <variant>

#include "frontend/ops/schedules.h"
#include "frontend/ops/step_state.h"

/// torch.optim's update rules, right from the first step.
namespace gradplan::ops {

struct Sgd {
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
};

struct Adam {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  bool amsgrad = false;
  bool decoupled_weight_decay = false;  ///< Makes it AdamW.
};

struct Optimizer {
  std::variant<Sgd, Adam> rule;
  double lr = 1e-3;   ///< The first value of a hyperparameter.
  Schedule schedule;  ///< If set, makes each step's learning rate from that hyperparameter.
  double weight_decay = 0;
  /// Starts the names of its state: `lr`, `optimizer.step`, `optimizer.c1.weight.exp_avg` and so on.
  std::string prefix;
};

/// One step on those of the named parameters that `loss` depends on; the others and their optimizer state
/// are left alone. Throws UserError for a bad setting, or if the loss depends on none.
void minimize(StepState& state, ir::Value loss, const std::vector<std::string>& parameters,
              const Optimizer& optimizer);

}  // namespace gradplan::ops
