#include <algorithm>
#include <map>

#include "plan/verify.h"

namespace gradplan::plan {
namespace {

/// When an arena buffer's bytes must be its own. This is worked out afresh: its declared life is not trusted.
struct Tenancy {
  const Buffer* buffer = nullptr;
  int64_t first_use = 0;  ///< A write, as verify_values() has proved.
  int64_t last_use = 0;
  int64_t begin = 0;  ///< Like `end`, a launch that is included.
  int64_t end = 0;
};

std::vector<Tenancy> find_tenancies(const Variant& variant) {
  std::vector<Tenancy> tenancies(variant.buffers.size());
  for (int64_t launch = 0; launch < std::ssize(variant.launches); ++launch) {
    for (const Argument& argument : variant.launches[launch].arguments) {
      Tenancy& tenancy = tenancies[argument.buffer];
      if (tenancy.buffer == nullptr) tenancy = {&variant.buffers[argument.buffer], launch};
      tenancy.last_use = launch;
    }
  }
  std::erase_if(tenancies, [](const Tenancy& tenancy) {
    return tenancy.buffer == nullptr || tenancy.buffer->space != Space::arena;
  });
  // What enters a loop is needed by every trip, and what leaves one may hold a part from every trip.
  const LoopNest nest(variant);
  for (Tenancy& tenancy : tenancies) {
    const Loop* left = nest.between(tenancy.first_use, tenancy.last_use);
    const Loop* entered = nest.between(tenancy.last_use, tenancy.first_use);
    tenancy.begin = left != nullptr ? left->first : tenancy.first_use;
    tenancy.end = entered != nullptr ? entered->end - 1 : tenancy.last_use;
  }
  return tenancies;
}

[[noreturn]] void report_overlap(const Variant& variant, const Tenancy& a, const Tenancy& b) {
  const bool b_intrudes = a.begin <= b.first_use && b.first_use <= a.end;
  const Tenancy& intruder = b_intrudes ? b : a;
  const Tenancy& victim = b_intrudes ? a : b;
  const bool in_order = victim.first_use <= intruder.first_use && intruder.first_use <= victim.last_use;
  user_error("{} writes {} over {} at arena byte {}, which {} still needs{}",
             launch_name(variant, intruder.first_use), buffer_name(*intruder.buffer),
             buffer_name(*victim.buffer), std::max(a.buffer->offset, b.buffer->offset),
             launch_name(variant, victim.last_use), in_order ? "" : " after another trip of a loop");
}

}  // namespace

void verify_memory(const Variant& variant) {
  std::vector<Tenancy> tenancies = find_tenancies(variant);
  std::ranges::stable_sort(tenancies, {}, &Tenancy::begin);
  // By the byte after their last. A tenant that has left stays here until its bytes are wanted.
  std::map<int64_t, const Tenancy*> tenants;
  for (const Tenancy& tenancy : tenancies) {
    const int64_t top = tenancy.buffer->offset + tenancy.buffer->bytes;
    for (auto other = tenants.upper_bound(tenancy.buffer->offset);
         other != tenants.end() && other->second->buffer->offset < top; other = tenants.erase(other)) {
      if (other->second->end >= tenancy.begin) report_overlap(variant, *other->second, tenancy);
    }
    tenants[top] = &tenancy;
  }
}

}  // namespace gradplan::plan
