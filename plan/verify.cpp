#include "plan/verify.h"

namespace gradplan::plan {
namespace {

std::string with_origin(const std::string& name, const Location& origin) {
  const std::string place = to_string(origin);
  return place.empty() ? name : fmt::format("{} ({})", name, place);
}

}  // namespace

void verify(const Variant& variant) {
  verify_values(variant);
  verify_memory(variant);
  verify_streams(variant);
  verify_pauses(variant);
}

std::string launch_name(const Variant& variant, int64_t launch) {
  return with_origin(fmt::format("launch {}", launch), variant.launches[launch].origin);
}

std::string buffer_name(const Buffer& buffer) { return with_origin("'" + buffer.name + "'", buffer.origin); }

LoopNest::LoopNest(const Variant& variant) : loops_(variant.loops) {
  const Loop* open = nullptr;
  for (int64_t launch = 0; launch < std::ssize(variant.launches); ++launch) {
    while (open != nullptr && open->end <= launch) open = parents_[open - loops_.data()];
    while (parents_.size() < loops_.size() && loops_[parents_.size()].first == launch) {
      parents_.push_back(open);
      open = &loops_[parents_.size() - 1];
    }
    innermost_.push_back(open);
  }
}

const Loop* LoopNest::between(int64_t inside, int64_t outside) const {
  const Loop* found = nullptr;
  for (const Loop* loop = innermost_[inside];
       loop != nullptr && (outside < loop->first || outside >= loop->end);
       loop = parents_[loop - loops_.data()]) {
    found = loop;
  }
  return found;
}

}  // namespace gradplan::plan
