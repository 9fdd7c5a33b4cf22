#include "simulator/sample/report.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "simulator/sample/loops.h"

namespace gradplan::simulator {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kListedInstructions = 5;

std::string class_of(const std::string& name, const Instruction& instruction) {
  static const std::map<std::string_view, const char*> kByOpcode{
      {"mma", "mma"},         {"ldmatrix", "ldmatrix"}, {"cp", "cp_async"},
      {"atom", "atomic"},     {"red", "atomic"},        {"shfl", "shuffle"},
      {"vote", "shuffle"},    {"redux", "shuffle"},     {"bar", "barrier"},
      {"barrier", "barrier"}, {"fence", "barrier"},     {"membar", "barrier"},
      {"mov", "move"},        {"cvta", "move"},         {"selp", "select"},
      {"setp", "select"},     {"cvt", "conversion"},    {"fma", "fma"}};
  const std::string opcode = name.substr(0, name.find('.'));
  if (const auto found = kByOpcode.find(opcode); found != kByOpcode.end()) return found->second;
  if (opcode == "ld" || opcode == "ldu" || opcode == "st")
    return to_string(instruction.form.space) + std::string(opcode == "st" ? "_store" : "_load");
  if (instruction.flow != Flow::compute) return "control";
  return instruction.form.type.is_float() ? "float" : "integer";
}

Json describe(const Traffic& traffic) {
  return {{"requested_bytes", traffic.requested_bytes},
          {"used_bytes", traffic.used_bytes},
          {"sector_bytes", traffic.sector_bytes}};
}

Json describe(const Counts& counts) {
  return {{"instructions", counts.executions},
          {"reads", describe(counts.reads)},
          {"writes", describe(counts.writes)},
          {"wavefronts", counts.shared.actual},
          {"ideal_wavefronts", counts.shared.ideal}};
}

uint64_t extra_wavefronts(const Counts& counts) { return counts.shared.actual - counts.shared.ideal; }

uint64_t unused_bytes(const Counts& counts) {
  return counts.reads.sector_bytes - counts.reads.used_bytes + counts.writes.sector_bytes -
         counts.writes.used_bytes;
}

Json list_worst(const Kernel& kernel, const std::vector<Counts>& counts,
                const std::vector<LoopPosition>& loops, uint64_t (*waste)(const Counts&)) {
  std::vector<size_t> order(counts.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](size_t pc) { return waste(counts[pc]) == 0; });
  std::ranges::stable_sort(order, std::greater{}, [&](size_t pc) { return waste(counts[pc]); });
  order.resize(std::min(order.size(), kListedInstructions));
  Json list = Json::array();
  for (const size_t pc : order) {
    list.push_back({{"line", kernel.instructions[pc].line},
                    {"opcode", kernel.opcodes[pc]},
                    {"loop_depth", loops[pc].depth},
                    {"executions", counts[pc].executions},
                    {"waste", waste(counts[pc])}});
  }
  return list;
}

}  // namespace

Json report(const Kernel& kernel, const Counters& counters) {
  const std::vector<Counts>& counts = counters.by_instruction();
  const std::vector<LoopPosition> loops = find_loops(kernel);
  std::vector<Counts> by_depth(std::ranges::max(loops, {}, &LoopPosition::depth).depth + 1);
  Counts inner;
  uint64_t unreached = 0;
  std::map<std::string, uint64_t> by_class;
  for (size_t pc = 0; pc < counts.size(); ++pc) {
    if (counts[pc].executions == 0) {
      unreached += kernel.opcodes[pc].empty() ? 0 : 1;
      continue;
    }
    by_depth[loops[pc].depth] += counts[pc];
    if (loops[pc].is_inner) inner += counts[pc];
    by_class[class_of(kernel.opcodes[pc], kernel.instructions[pc])] += counts[pc].executions;
  }
  Json depths = Json::array();
  for (const Counts& depth : by_depth) depths.push_back(describe(depth));
  return {{"total", describe(counters.total())},
          {"once_per_block",
           {{"reads", describe(counters.block_reads())}, {"writes", describe(counters.block_writes())}}},
          {"inner_loops", describe(inner)},
          {"by_loop_depth", depths},
          {"by_class", by_class},
          {"unreached_instructions", unreached},
          {"worst_conflicts", list_worst(kernel, counts, loops, extra_wavefronts)},
          {"worst_coalescing", list_worst(kernel, counts, loops, unused_bytes)}};
}

}  // namespace gradplan::simulator
