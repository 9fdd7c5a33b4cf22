#pragma once

#include <functional>
#include <vector>

#include "ir/ir.h"

/// The schedules of torch.optim.lr_scheduler, in closed form.
namespace gradplan::ops {

/// The learning rate of a step, from the base rate and the number of steps before it. All are f64 scalars.
using Schedule = std::function<ir::Value(ir::Value lr, ir::Value step)>;

Schedule step_schedule(int64_t step_size, double gamma);
Schedule multi_step_schedule(const ir::Ints& milestones, double gamma);
Schedule constant_schedule(double factor, int64_t total_iters);
Schedule linear_schedule(double start_factor, double end_factor, int64_t total_iters);
Schedule polynomial_schedule(int64_t total_iters, double power);
Schedule cosine_schedule(int64_t half_period, double eta_min);
/// Each schedule after the first takes over at its milestone, and counts its steps from there.
Schedule sequential_schedule(const std::vector<Schedule>& schedules, const ir::Ints& milestones);

}  // namespace gradplan::ops
