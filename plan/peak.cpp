#include "plan/peak.h"

#include <algorithm>
#include <numeric>

#include "plan/memory_use.h"
#include "support/module_name.h"
#include "support/units.h"

namespace gradplan::plan {
namespace {

void sort_by_size(std::vector<const Buffer*>& buffers) {
  std::ranges::stable_sort(buffers, std::greater<>(), &Buffer::bytes);
}

}  // namespace

Peak peak_of(const Variant& variant) {
  // Unsigned, since the declared lives in a foreign plan need not add up to anything sensible.
  std::vector<uint64_t> live(variant.launches.size() + 1);
  for (const Buffer& buffer : variant.buffers) {
    if (buffer.space != Space::arena) continue;
    live[buffer.first] += buffer.bytes;
    live[buffer.last + 1] -= buffer.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  Peak peak{.launch = std::ranges::max_element(live) - live.begin()};
  for (const Buffer& buffer : variant.buffers) {
    if (buffer.space == Space::arena && buffer.first <= peak.launch && peak.launch <= buffer.last)
      peak.buffers.push_back(&buffer);
  }
  sort_by_size(peak.buffers);
  return peak;
}

std::string largest_at_peak(const Plan& plan, int count) {
  const Variant* fullest = &plan.entries.front().variants.front();
  for (const Entry& entry : plan.entries) {
    for (const Variant& variant : entry.variants) {
      if (variant.live_bytes > fullest->live_bytes) fullest = &variant;
    }
  }
  std::vector<const Buffer*> buffers = peak_of(*fullest).buffers;
  for (const Buffer& buffer : fullest->buffers) {
    if (buffer.space != Space::arena && buffer.space != Space::status && !is_on_host(plan, buffer))
      buffers.push_back(&buffer);
  }
  sort_by_size(buffers);
  buffers.resize(std::min<size_t>(buffers.size(), count));

  std::string text;
  for (const Buffer* buffer : buffers) {
    text +=
        fmt::format("\n  {:>9}  {}: {}", format_bytes(buffer->bytes), buffer->name, to_string(buffer->type));
    if (buffer->origin != Location{})
      text += " from " + with_module(to_string(buffer->origin), buffer->origin);
  }
  return text;
}

}  // namespace gradplan::plan
