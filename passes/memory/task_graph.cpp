#include "passes/memory/task_graph.h"

#include <algorithm>
#include <set>

#include "support/error.h"

namespace gradplan::passes {
namespace {

// Scalars, such as an optimizer's bias correction, must not hold up what needs them.
constexpr int64_t kNegligibleBytes = 64;

/// The readers of a tensor that have yet to run.
struct Readers {
  int32_t count = 0;
  int32_t combined = 0;  ///< Their ids by exclusive or, which is the id of the last one left.

  void add(int32_t task) {
    ++count;
    combined ^= task;
  }
  void remove(int32_t task) {
    --count;
    combined ^= task;
  }
};

class Orderer {
 public:
  explicit Orderer(const TaskGraph& graph)
      : graph_(graph),
        bytes_(graph.bytes),
        readers_(graph.bytes.size()),
        followers_(graph.tasks.size()),
        waiting_(graph.tasks.size()),
        done_(graph.tasks.size()) {
    Ids makers(graph.bytes.size());
    for (int32_t id = 0; id < std::ssize(graph.tasks); ++id) {
      const Task& task = graph.tasks[id];
      if (task.is_on_demand && !graph.unparkers.empty() && graph.unparkers[task.outputs[0]] == id) continue;
      for (const int32_t output : task.outputs) makers[output] = id;
      if (task.is_on_demand) bytes_[task.outputs[0]] = 0;
      if (task.writes_back) bytes_[task.inputs[0]] = 0;
      for (const int32_t input : task.inputs) {
        readers_[input].add(id);
        followers_[makers[input]].push_back(id);
      }
      for (const int32_t earlier : task.follows) followers_[earlier].push_back(id);
      waiting_[id] = std::ssize(task.inputs) + std::ssize(task.follows);
      if (waiting_[id] == 0) candidates_.insert(id);
    }
  }

  Ids order() {
    while (!overdue_.empty() || next_ < std::ssize(graph_.tasks)) {
      const int32_t id = overdue_.empty() ? next_++ : overdue_.extract(overdue_.begin()).value();
      if (!done_[id] && waiting_[id] == 0) run(id);
      while (!candidates_.empty()) {
        const int32_t candidate = candidates_.extract(candidates_.begin()).value();
        if (!done_[candidate] && waiting_[candidate] == 0 && is_worth_hurrying(graph_.tasks[candidate]))
          run(candidate);
      }
    }
    internal_check(order_.size() == graph_.tasks.size(), "the tasks have a cycle");
    std::erase_if(order_, [&](int32_t id) { return graph_.tasks[id].is_on_demand; });
    return std::move(order_);
  }

 private:
  bool is_worth_hurrying(const Task& task) const {
    int64_t growth = task.modes[0].workspace_bytes;
    for (const int32_t output : task.outputs) growth += bytes_[output];
    for (const int32_t input : task.inputs) growth -= readers_[input].count == 1 ? bytes_[input] : 0;
    return !task.keeps_place && growth <= kNegligibleBytes;
  }

  void run(int32_t id) {
    done_[id] = true;
    order_.push_back(id);
    for (const int32_t follower : followers_[id]) {
      if (--waiting_[follower] > 0) continue;
      candidates_.insert(follower);
      if (follower < next_) overdue_.insert(follower);
    }
    for (const int32_t input : graph_.tasks[id].inputs) {
      readers_[input].remove(id);
      if (readers_[input].count == 1) candidates_.insert(readers_[input].combined);
    }
    for (const int32_t follower : followers_[id]) {
      if (graph_.tasks[follower].writes_back && waiting_[follower] == 0 && !done_[follower]) run(follower);
    }
  }

  const TaskGraph& graph_;
  std::vector<int64_t> bytes_;
  std::vector<Readers> readers_;
  std::vector<Ids> followers_;
  std::vector<int64_t> waiting_;
  std::vector<bool> done_;
  std::set<int32_t> candidates_;
  int32_t next_ = 0;           ///< The first task whose turn has not come.
  std::set<int32_t> overdue_;  ///< Those that were not ready in their turn, and are now.
  Ids order_;
};

}  // namespace

Ids order_tasks(const TaskGraph& graph) { return Orderer(graph).order(); }

}  // namespace gradplan::passes
