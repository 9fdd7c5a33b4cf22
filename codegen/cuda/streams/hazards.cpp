#include "codegen/cuda/streams/hazards.h"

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

  void put_before(Task& task) const {
    if (writer && readers.empty()) task.after.push_back(*writer);
    task.after.insert(task.after.end(), readers.begin(), readers.end());
  }
};

/// Calls `visit` for each argument of each launch, with every buffer's uses by the earlier launches.
template <class Visit>
void for_each_use(const plan::Variant& variant, std::span<Task> tasks, Visit visit) {
  std::vector<LastUses> uses(variant.buffers.size());
  for (int64_t launch = 0; launch < std::ssize(variant.launches); ++launch) {
    const std::vector<plan::Argument>& arguments = variant.launches[launch].arguments;
    Task& task = tasks[launch];
    for (const plan::Argument& argument : arguments) visit(task, argument, uses);
    for (const plan::Argument& argument : arguments) uses[argument.buffer].add(launch, argument.access);
    std::ranges::sort(task.after);
    task.after.erase(std::ranges::unique(task.after).begin(), task.after.end());
  }
}

/// The buffer that was the last to have each byte of the arena.
class Owners {
 public:
  /// Returns those that had them.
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

}  // namespace

void add_data_hazards(const plan::Variant& variant, std::span<Task> tasks) {
  for_each_use(variant, tasks,
               [](Task& task, const plan::Argument& argument, std::span<const LastUses> uses) {
                 const LastUses& own = uses[argument.buffer];
                 if (argument.access != plan::Access::read) {
                   own.put_before(task);
                 } else if (own.writer) {
                   task.after.push_back(*own.writer);
                 }
               });
}

void add_reuse_hazards(const plan::Variant& variant, std::span<Task> tasks) {
  Owners owners;
  for_each_use(variant, tasks,
               [&](Task& task, const plan::Argument& argument, std::span<const LastUses> uses) {
                 const plan::Buffer& buffer = variant.buffers[argument.buffer];
                 if (buffer.space != plan::Space::arena || uses[argument.buffer].writer) return;
                 for (const int64_t previous :
                      owners.take(argument.buffer, buffer.offset, buffer.offset + buffer.bytes))
                   uses[previous].put_before(task);
               });
}

}  // namespace gradplan::codegen
