#include "plan/collectives.h"

#include <algorithm>
#include <array>

namespace gradplan::plan {

std::string_view to_string(Collective::Kind kind) {
  constexpr std::array<std::string_view, 4> kNames{"all_reduce", "broadcast", "all_gather", "reduce_scatter"};
  return kNames.at(static_cast<size_t>(kind));
}

bool has_collectives(const Variant& variant) {
  return std::ranges::any_of(variant.launches,
                             [](const Launch& launch) { return launch.collective() != nullptr; });
}

int64_t sent_bytes(const Collective& collective, int64_t replicas) {
  const int64_t bytes = collective.count * byte_size(collective.dtype);
  if (collective.kind == Collective::Kind::broadcast) return bytes;
  return collective.kind == Collective::Kind::all_reduce ? 2 * (bytes - bytes / replicas)
                                                         : bytes * (replicas - 1);
}

}  // namespace gradplan::plan
