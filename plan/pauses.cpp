#include "plan/pauses.h"

#include <algorithm>

namespace gradplan::plan {

int64_t first_launch(const Variant& variant, int64_t stretch) {
  if (stretch > last_stretch(variant)) return std::ssize(variant.launches);
  return stretch == 0 ? 0 : variant.pauses[stretch - 1].launch;
}

bool communicates(const Variant& variant, Leg leg) {
  const auto launches = variant.launches.begin();
  return std::ranges::any_of(launches + first_launch(variant, leg.first),
                             launches + first_launch(variant, leg.last + 1), &Launch::collective);
}

std::vector<int64_t> first_stretches(const Plan& plan, const Variant& variant) {
  std::vector<int64_t> stretches(plan.state.size() + variant.inputs.size(), last_stretch(variant));
  for (int64_t stretch = last_stretch(variant) - 1; stretch >= 0; --stretch) {
    for (int64_t index = first_launch(variant, stretch); index < first_launch(variant, stretch + 1);
         ++index) {
      for (const Argument& argument : variant.launches[index].arguments) {
        const Buffer& buffer = variant.buffers[argument.buffer];
        if (buffer.space == Space::state) stretches[buffer.slot] = stretch;
        if (buffer.space == Space::input) stretches[plan.state.size() + buffer.slot] = stretch;
      }
    }
  }
  stretches.resize(stretches.size() + variant.outputs.size(), 0);
  return stretches;
}

}  // namespace gradplan::plan
