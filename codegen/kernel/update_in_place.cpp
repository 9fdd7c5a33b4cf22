#include "codegen/kernel/update_in_place.h"

#include <algorithm>
#include <map>

#include "codegen/kernel/dependencies.h"

namespace gradplan::codegen {
namespace {

/// Whether the stage could overwrite `state` as it goes.
bool reads_only_own_point(const Stage& stage, BufferId state) {
  const Store& store = stage.stores[0];
  return std::ranges::all_of(accesses(stage), [&](const Access& access) {
    return access.buffer != state || (store.combine == nullptr && *access.indices == store.indices);
  });
}

Stage copy_stage(Program& program, const Update& update) {
  const Buffer& shadow = program.buffers[update.next];
  Stage stage{.label = "copy", .origin = shadow.origin};
  Indices at;
  for (const int64_t size : shadow.type.shape) at.push_back(program.add_axis(stage, {size}));
  stage.stores.push_back({update.state, at, program.load(update.next, at)});
  return stage;
}

}  // namespace

void update_in_place(Program& program, std::vector<Stage>& stages, const std::vector<Update>& updates) {
  Dependencies graph;
  std::map<BufferId, int64_t> writers;
  std::map<BufferId, std::set<int64_t>> readers;
  for (const Stage& stage : stages) {
    const int64_t node = graph.add_node();
    for (const Access& access : accesses(stage)) {
      if (access.writes) {
        writers[access.buffer] = node;
        continue;
      }
      readers[access.buffer].insert(node);
      if (writers.contains(access.buffer)) graph.add_edge(writers[access.buffer], node);
    }
  }

  std::map<BufferId, BufferId> in_place;
  for (const Update& update : updates) {
    int64_t writer = writers.at(update.next);
    if (reads_only_own_point(stages[writer], update.state) &&
        !graph.reaches_any(writer, readers[update.state])) {
      in_place[update.next] = update.state;
      stages[writer].stores[0].buffer = update.state;
    } else {
      stages.push_back(copy_stage(program, update));
      const int64_t copier = graph.add_node();
      graph.add_edge(writer, copier);
      writer = copier;
    }
    for (const int64_t reader : readers[update.state]) graph.add_edge(reader, writer);
  }

  Substitution rename(program.pool);
  rename.on_load = [&](const Expr* load) {
    return in_place.contains(load->number)
               ? program.load(in_place[load->number], load->indices, load->guard())
               : load;
  };
  std::vector<Stage> ordered;
  for (const int64_t node : graph.order()) ordered.emplace_back(std::move(stages[node])).substitute(rename);
  stages = std::move(ordered);
}

}  // namespace gradplan::codegen
