#include "frontend/ops/schedules.h"

#include <numbers>

#include "ir/ops.h"

namespace gradplan::ops {
namespace {

using ir::Value;

Value reached(Value step, int64_t milestone) { return ir::ge(step, static_cast<double>(milestone)); }
Value progress(Value step, int64_t total) { return ir::minimum(step / static_cast<double>(total), 1.0); }

}  // namespace

Schedule step_schedule(int64_t step_size, double gamma) {
  return [=](Value lr, Value step) {
    return lr * ir::pow(gamma, ir::floor(step / static_cast<double>(step_size)));
  };
}

Schedule multi_step_schedule(const ir::Ints& milestones, double gamma) {
  return [=](Value lr, Value step) {
    for (const int64_t milestone : milestones) {
      const Value decayed = lr * gamma;
      lr = ir::select(reached(step, milestone), decayed, lr);
    }
    return lr;
  };
}

Schedule constant_schedule(double factor, int64_t total_iters) {
  return [=](Value lr, Value step) {
    return lr * ir::select(reached(step, total_iters), 1.0, ir::full_like(lr, factor));
  };
}

Schedule linear_schedule(double start_factor, double end_factor, int64_t total_iters) {
  return [=](Value lr, Value step) {
    return lr * (progress(step, total_iters) * (end_factor - start_factor) + start_factor);
  };
}

Schedule polynomial_schedule(int64_t total_iters, double power) {
  return [=](Value lr, Value step) { return lr * ir::pow(1.0 - progress(step, total_iters), power); };
}

Schedule cosine_schedule(int64_t half_period, double eta_min) {
  return [=](Value lr, Value step) {
    const Value wave = ir::cos(step * (std::numbers::pi / static_cast<double>(half_period)));
    return (lr - eta_min) * ((wave + 1.0) * 0.5) + eta_min;
  };
}

Schedule sequential_schedule(const std::vector<Schedule>& schedules, const ir::Ints& milestones) {
  return [=](Value lr, Value step) {
    Value rate = schedules[0](lr, step);
    for (size_t i = 0; i < milestones.size(); ++i) {
      const Value next = schedules[i + 1](lr, step - static_cast<double>(milestones[i]));
      rate = ir::select(reached(step, milestones[i]), next, rate);
    }
    return rate;
  };
}

}  // namespace gradplan::ops
