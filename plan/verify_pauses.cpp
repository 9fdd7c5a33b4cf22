#include "plan/verify.h"

namespace gradplan::plan {
namespace {

/// For each buffer, the number of the pause that shows it to the host, or 0.
std::vector<int64_t> showing_pauses(const Variant& variant) {
  std::vector<int64_t> by_output(variant.outputs.size());
  for (int64_t number = 1; number <= std::ssize(variant.pauses); ++number) {
    const std::optional<int64_t> output = variant.pauses[number - 1].output;
    if (!output) continue;
    user_check(by_output[*output] == 0, "two pauses show the output '{}'", variant.outputs[*output].name);
    by_output[*output] = number;
  }
  std::vector<int64_t> numbers;
  numbers.reserve(variant.buffers.size());
  for (const Buffer& buffer : variant.buffers) {
    numbers.push_back(buffer.space == Space::output   ? by_output[buffer.slot]
                      : buffer.space == Space::status ? buffer.slot
                                                      : 0);
  }
  return numbers;
}

}  // namespace

void verify_pauses(const Variant& variant) {
  const std::vector<Pause>& pauses = variant.pauses;
  if (pauses.empty()) return;
  user_check(variant.commit_point >= pauses.back().launch,
             "the commit point comes before the last pause, so a paused run could have written state");
  const std::vector<int64_t> shown_at = showing_pauses(variant);
  const LoopNest nest(variant);
  int64_t passed = 0;
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    for (; passed < std::ssize(pauses) && pauses[passed].launch == index; ++passed) {
      const Loop* loop = nest.between(index, -1);
      user_check(loop == nullptr || loop->first == index, "a loop holds pause {}", passed + 1);
    }
    for (const Argument& argument : variant.launches[index].arguments) {
      const Buffer& buffer = variant.buffers[argument.buffer];
      if (buffer.after > passed) {
        user_error("{} touches {}, which arrives only after pause {}", launch_name(variant, index),
                   buffer_name(buffer), buffer.after);
      }
      const int64_t shown = shown_at[argument.buffer];
      if (argument.access != Access::read && shown > 0 && shown <= passed) {
        user_error("{} writes {} after pause {}, which shows it", launch_name(variant, index),
                   buffer_name(buffer), shown);
      }
    }
  }
}

}  // namespace gradplan::plan
