#include "simulator/sample/loops.h"

#include <algorithm>
#include <map>
#include <utility>

namespace gradplan::simulator {
namespace {

using Edges = std::vector<std::vector<uint32_t>>;

Edges find_successors(const Kernel& kernel) {
  Edges successors(kernel.instructions.size());
  for (uint32_t pc = 0; pc < successors.size(); ++pc) {
    const Instruction& instruction = kernel.instructions[pc];
    const bool branches = instruction.flow == Flow::branch;
    if (instruction.guard != kNoRegister || (!branches && instruction.flow != Flow::exit))
      successors[pc].push_back(pc + 1);
    if (!branches) continue;
    for (uint32_t i = 0; i < std::max(instruction.form.option, 1U); ++i)
      successors[pc].push_back(kernel.labels[instruction.immediate + i]);
  }
  return successors;
}

struct Search {
  Edges predecessors;
  std::map<uint32_t, std::vector<uint32_t>> latches;  ///< By header: the instructions that jump back to it.
};

Search search_depth_first(const Edges& successors) {
  enum class State : uint8_t { unseen, open, closed };
  Search search{Edges(successors.size())};
  std::vector states(successors.size(), State::unseen);
  std::vector<std::pair<uint32_t, size_t>> stack{{0, 0}};
  while (!stack.empty()) {
    const uint32_t pc = stack.back().first;
    const size_t edge = stack.back().second++;
    states[pc] = edge < successors[pc].size() ? State::open : State::closed;
    if (states[pc] == State::closed) {
      stack.pop_back();
      continue;
    }
    const uint32_t next = successors[pc][edge];
    search.predecessors[next].push_back(pc);
    if (states[next] == State::open) search.latches[next].push_back(pc);
    if (states[next] == State::unseen) stack.emplace_back(next, 0);
  }
  return search;
}

}  // namespace

std::vector<LoopPosition> find_loops(const Kernel& kernel) {
  const Search search = search_depth_first(find_successors(kernel));
  std::vector<LoopPosition> positions(kernel.instructions.size());
  for (const auto& [header, latches] : search.latches) {
    std::vector<bool> in_body(positions.size());
    in_body[header] = true;
    bool is_inner = true;
    for (std::vector<uint32_t> work = latches; !work.empty();) {
      const uint32_t pc = work.back();
      work.pop_back();
      if (in_body[pc]) continue;
      in_body[pc] = true;
      is_inner = is_inner && !search.latches.contains(pc);
      work.insert(work.end(), search.predecessors[pc].begin(), search.predecessors[pc].end());
    }
    for (size_t pc = 0; pc < positions.size(); ++pc) {
      if (in_body[pc]) positions[pc] = {positions[pc].depth + 1, positions[pc].is_inner || is_inner};
    }
  }
  return positions;
}

}  // namespace gradplan::simulator
