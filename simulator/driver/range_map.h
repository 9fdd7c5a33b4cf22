#pragma once

#include <cstdint>
#include <iterator>
#include <map>

namespace gradplan::simulator {

/// A value for each byte of some memory, held by runs.
template <class Value>
class RangeMap {
 public:
  /// Calls `visit(value, begin, end)` on the runs that make up a range.
  template <class Visit>
  void for_each(uint64_t begin, uint64_t end, Visit visit) {
    const auto last = cut(end);
    for (auto run = cut(begin); run != last; ++run) visit(run->second, run->first, std::next(run)->first);
  }

  void assign(uint64_t begin, uint64_t end, const Value& value) {
    if (begin == end) return;
    const auto last = cut(end);
    runs_.emplace_hint(runs_.erase(cut(begin), last), begin, value);
  }

 private:
  auto cut(uint64_t offset) {
    return runs_.try_emplace(offset, std::prev(runs_.upper_bound(offset))->second).first;
  }

  std::map<uint64_t, Value> runs_{{0, Value{}}};  ///< By their first byte.
};

}  // namespace gradplan::simulator
