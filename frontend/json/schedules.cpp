#include "frontend/json/schedules.h"

#include <algorithm>
#include <cmath>

namespace gradplan::frontend {
namespace {

struct ScheduleType {
  std::string name;
  Names settings;
  ops::Schedule (*read)(const Field&);
};

double amount(const Field& owner, const char* key, std::optional<double> fallback) {
  const Field field = owner[key];
  const double value = fallback ? field.real(*fallback) : field.real();
  field.check(value >= 0 && std::isfinite(value), "'{}' must be finite and not negative, but is {}", key,
              value);
  return value;
}

ops::Schedule sequential(const Field& field) {
  std::vector<ops::Schedule> schedules;
  for (const Field& item : field["schedules"].items()) schedules.push_back(read_schedule(item));
  const ir::Ints milestones = field["milestones"].integers(0);
  field["milestones"].check(
      milestones.size() + 1 == schedules.size() && std::ranges::is_sorted(milestones),
      "'milestones' needs the first step of each schedule but the first, in ascending order");
  return ops::sequential_schedule(schedules, milestones);
}

const std::vector<ScheduleType>& schedule_types() {
  // clang-format off
  static const std::vector<ScheduleType> types{
      {"step", {"step_size", "gamma"}, [](const Field& f) { return ops::step_schedule(f["step_size"].size(), amount(f, "gamma", 0.1)); }},
      {"multi_step", {"milestones", "gamma"}, [](const Field& f) {
         return ops::multi_step_schedule(f["milestones"].integers(0), amount(f, "gamma", 0.1)); }},
      {"exponential", {"gamma"}, [](const Field& f) { return ops::step_schedule(1, amount(f, "gamma", std::nullopt)); }},
      {"constant", {"factor", "total_iters"}, [](const Field& f) {
         return ops::constant_schedule(amount(f, "factor", 1.0 / 3), f["total_iters"].size(5)); }},
      {"linear", {"start_factor", "end_factor", "total_iters"}, [](const Field& f) {
         return ops::linear_schedule(amount(f, "start_factor", 1.0 / 3), amount(f, "end_factor", 1), f["total_iters"].size(5)); }},
      {"polynomial", {"total_iters", "power"}, [](const Field& f) {
         return ops::polynomial_schedule(f["total_iters"].size(5), amount(f, "power", 1)); }},
      {"cosine", {"T_max", "eta_min"}, [](const Field& f) { return ops::cosine_schedule(f["T_max"].size(), amount(f, "eta_min", 0)); }},
      {"sequential", {"schedules", "milestones"}, sequential}};
  // clang-format on
  return types;
}

}  // namespace

ops::Schedule read_schedule(const Field& field) {
  Names names;
  for (const ScheduleType& type : schedule_types()) names.push_back(type.name);
  const ScheduleType& type = schedule_types()[field["type"].choice("schedule", names)];
  Names keys = type.settings;
  keys.insert(keys.begin(), "type");
  field.expect_keys(keys);
  return type.read(field);
}

}  // namespace gradplan::frontend
