#include "plan/report/by_line.h"

#include <algorithm>
#include <map>

#include "plan/launches.h"
#include "plan/peak.h"

namespace gradplan::plan {
namespace {

struct Part {
  const Location* origin;
  long double amount;
  int64_t index;
};

std::vector<LineShare> group_by_line(std::vector<Part> parts) {
  std::ranges::stable_sort(parts, std::greater<>(), &Part::amount);
  std::vector<LineShare> shares;
  std::map<std::string, size_t> places;
  for (const Part& part : parts) {
    const auto [place, is_new] = places.emplace(source_line(*part.origin), shares.size());
    if (is_new) shares.push_back({.source = place->first, .largest = part.index});
    LineShare& share = shares[place->second];
    share.amount = static_cast<int64_t>(std::min<long double>(share.amount + part.amount, INT64_MAX));
    ++share.parts;
  }
  std::ranges::stable_sort(shares, std::greater<>(), &LineShare::amount);
  return shares;
}

}  // namespace

std::string source_line(const Location& origin) {
  if (origin == Location{}) return "no source";
  return to_string(origin.line > 0 ? Location{origin.file, origin.line} : origin);
}

std::vector<LineShare> peak_by_line(const Variant& variant) {
  std::vector<Part> parts;
  for (const Buffer* buffer : peak_of(variant).buffers)
    parts.push_back(
        {&buffer->origin, static_cast<long double>(buffer->bytes), buffer - variant.buffers.data()});
  return group_by_line(std::move(parts));
}

std::vector<LineShare> recomputation_by_line(const Variant& variant) {
  const std::vector<long double> runs = runs_of_launches(variant);
  std::vector<Part> parts;
  for (int64_t index = 0; index < std::ssize(runs); ++index) {
    const Launch& launch = variant.launches[index];
    if (launch.recomputed_flops > 0)
      parts.push_back({&launch.origin, runs[index] * launch.recomputed_flops, index});
  }
  return group_by_line(std::move(parts));
}

}  // namespace gradplan::plan
