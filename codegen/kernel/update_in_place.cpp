#include "codegen/kernel/update_in_place.h"

#include <algorithm>
#include <map>

#include "codegen/kernel/scatter_sort.h"
#include "passes/dependencies.h"

namespace gradplan::codegen {
namespace {

/// Whether the stage could overwrite `state` as it goes.
bool reads_only_own_point(const Stage& stage, BufferId state) {
  if (stage.is<Scatter, Sort>()) return can_replace_in_place(stage, state);
  const Store& store = stage.stores[0];
  return std::ranges::all_of(accesses(stage), [&](const Access& access) {
    return access.buffer != state ||
           (stage.stores.size() == 1 && store.combine == nullptr && *access.indices == store.indices);
  });
}

/// A plan has no copy from the host to the host, so such a value goes through the device.
std::vector<Stage> copies_for(Program& program, const Update& update) {
  Buffer passing = program.buffers[update.next];
  if (passing.space != plan::Space::host) return {copy_stage(program, update.next, update.state)};
  passing.space = plan::Space::arena;
  const BufferId on_device = program.add_buffer(passing);
  return {host_copy_stage(program, update.next, on_device, {.is_to_host = false}, passing.origin),
          host_copy_stage(program, on_device, update.state, {.is_to_host = true}, passing.origin)};
}

}  // namespace

Indices place_in_whole(const TensorType& whole, const TensorType& part, Indices at, const Index& trip,
                       int64_t axis) {
  if (whole.rank() != part.rank()) {
    at.insert(at.begin(), trip);
  } else if (whole != part) {
    at[axis] = trip * part.shape[axis] + at[axis];
  }
  return at;
}

Stage copy_stage(Program& program, BufferId from, BufferId to, const Index& trip, int64_t axis) {
  const TensorType& source = program.buffers[from].type;
  const TensorType& target = program.buffers[to].type;
  const bool fetches =
      std::pair(target.rank(), target.elements()) < std::pair(source.rank(), source.elements());
  const Shape& shape = (fetches ? target : source).shape;
  Stage stage{.label = "copy", .origin = program.buffers[from].origin};
  Indices in_part;
  for (const int64_t size : shape) in_part.push_back(program.add_axis(stage, {size}));
  const Indices in_whole =
      place_in_whole(fetches ? source : target, fetches ? target : source, in_part, trip, axis);
  stage.stores.push_back(
      {to, fetches ? in_part : in_whole, program.load(from, fetches ? in_whole : in_part)});
  return stage;
}

Stage host_copy_stage(Program& program, BufferId from, BufferId to, plan::Copy copy, const Location& origin) {
  const Indices start(program.buffers[from].type.rank());
  return {.label = copy.is_to_host ? "to_host" : "from_host",
          .origin = origin,
          .stores = {{to, start, program.load(from, start)}},
          .kind = copy};
}

void update_in_place(Program& program, std::vector<Stage>& stages, const std::vector<Update>& updates) {
  passes::Dependencies graph;
  std::map<BufferId, int64_t> writers;
  std::map<BufferId, std::set<int64_t>> readers;
  int64_t depth = 0;
  for (const Stage& stage : stages) {
    // The stages of a loop are in their final order already.
    const int64_t node = graph.add_node(stage.is<LoopMark, PauseMark>() || depth > 0);
    if (stage.is<LoopMark>()) depth += stage.as<LoopMark>()->opens ? 1 : -1;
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
      program.buffers[update.state].is_read_updated = !readers[update.next].empty();
      for (Store& store : stages[writer].stores) store.buffer = update.state;
    } else {
      for (Stage& copy : copies_for(program, update)) {
        stages.push_back(std::move(copy));
        const int64_t copier = graph.add_node();
        graph.add_edge(std::exchange(writer, copier), copier);
      }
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
  ordered.reserve(stages.size());
  for (const int64_t node : graph.order()) {
    Stage& stage = ordered.emplace_back(std::move(stages[node]));
    if (std::ranges::any_of(stage.closure().loads,
                            [&](const Expr* load) { return in_place.contains(load->number); }))
      stage.substitute(rename);
  }
  stages = std::move(ordered);
}

}  // namespace gradplan::codegen
