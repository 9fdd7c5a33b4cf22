#include "simulator/driver/tenants.h"

#include <algorithm>

namespace gradplan::simulator {

void Tenants::move_in(const Footprint& footprint) {
  for (const Touch& touch : footprint.touches) {
    const auto [region, begin] = touch.place;
    const uint64_t end = begin + touch.bytes;
    if (begin == end || !(touch.is_whole_buffer || touch.writes)) continue;
    const Tenant newcomer = touch.is_whole_buffer ? Tenant({begin, touch.bytes}) : std::nullopt;
    const bool is_read = std::ranges::any_of(footprint.touches, [&](const Touch& other) {
      return other.reads && other.place.region == region && other.place.offset < end &&
             begin < other.place.offset + other.bytes;
    });
    if (newcomer && !is_read) {
      tenants_[region].for_each(begin, end, [&](const Tenant& tenant, uint64_t from, uint64_t to) {
        if (tenant && tenant != newcomer) region->poison(from, to - from);
      });
    }
    tenants_[region].assign(begin, end, newcomer);
  }
}

}  // namespace gradplan::simulator
