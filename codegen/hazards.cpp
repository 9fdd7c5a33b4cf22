#include "codegen/hazards.h"

#include <algorithm>
#include <map>
#include <optional>

namespace gradplan::codegen {
namespace {

/// The launches that end a buffer's uses so far. All its other uses precede one of these.
struct LastUses {
  std::optional<int64_t> writer;
  std::vector<int64_t> readers;  ///< Since then.

  void add(int64_t launch, plan::Access access) {
    if (access == plan::Access::read) {
      readers.push_back(launch);
    } else {
      *this = {launch};
    }
  }

  void append_to(std::vector<int64_t>& after) const {
    if (writer && readers.empty()) after.push_back(*writer);
    after.insert(after.end(), readers.begin(), readers.end());
  }
};

/// The buffer that was the last to have each byte of the arena.
class Owners {
 public:
  /// Gives these bytes to the buffer, and returns their previous owners.
  std::vector<int64_t> take(int64_t buffer, int64_t begin, int64_t end) {
    const auto first = cut(begin);
    const auto last = cut(end);
    std::vector<int64_t> previous;
    for (auto run = first; run != last; ++run) {
      if (run->second) previous.push_back(*run->second);
    }
    runs_.emplace_hint(runs_.erase(first, last), begin, buffer);
    return previous;
  }

 private:
  using Runs = std::map<int64_t, std::optional<int64_t>>;

  Runs::iterator cut(int64_t offset) {
    return runs_.emplace(offset, std::prev(runs_.upper_bound(offset))->second).first;
  }

  Runs runs_{{0, std::nullopt}};  ///< By their first byte. Each ends where the next begins.
};

Dependencies find_hazards(const plan::Variant& variant, bool counts_reuse) {
  Dependencies dependencies(variant.launches.size());
  std::vector<LastUses> uses(variant.buffers.size());
  Owners owners;
  for (int64_t launch = 0; launch < std::ssize(variant.launches); ++launch) {
    const std::vector<plan::Argument>& arguments = variant.launches[launch].arguments;
    std::vector<int64_t>& after = dependencies[launch];
    for (const plan::Argument& argument : arguments) {
      const LastUses& own = uses[argument.buffer];
      if (argument.access != plan::Access::read) {
        own.append_to(after);
      } else if (own.writer) {
        after.push_back(*own.writer);
      }
      const plan::Buffer& buffer = variant.buffers[argument.buffer];
      if (!counts_reuse || buffer.space != plan::Space::arena || own.writer) continue;
      for (const int64_t previous : owners.take(argument.buffer, buffer.offset, buffer.offset + buffer.bytes))
        uses[previous].append_to(after);
    }
    for (const plan::Argument& argument : arguments) uses[argument.buffer].add(launch, argument.access);
    std::ranges::sort(after);
    after.erase(std::ranges::unique(after).begin(), after.end());
  }
  return dependencies;
}

}  // namespace

Dependencies data_hazards(const plan::Variant& variant) {
  return find_hazards(variant, /*counts_reuse=*/false);
}

Dependencies data_and_reuse_hazards(const plan::Variant& variant) {
  return find_hazards(variant, /*counts_reuse=*/true);
}

}  // namespace gradplan::codegen
