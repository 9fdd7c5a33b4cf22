#include "runtime/cuda/replay.h"

#include <algorithm>

namespace gradplan::runtime::cuda {
namespace {

/// The most launches that one loop adds to a graph by unrolling. Each node takes the driver time and memory.
constexpr int64_t kMaxUnrolled = 4096;

class Cutter {
 public:
  Cutter(const Driver& driver, const plan::Variant& variant, CUstream stream,
         const std::function<void(const Stretch&)>& queue)
      : driver_(driver), variant_(variant), stream_(stream), queue_(queue) {}

  std::vector<Replay::Piece> cut(Stretch rest) const {
    std::vector<Replay::Piece> pieces;
    for_each_outer_loop(rest, [&](const Stretch& body, int64_t trips) {
      const int64_t body_launches = launches_in(body);
      if (trips <= kMaxUnrolled / body_launches) return;
      const bool commits = rest.holds_commit_point && variant_.commit_point <= body.first;
      add_graph(pieces, {rest.first, body.first, rest.next_loop, 1, commits});
      rest = {body.end, rest.end, body.next_loop, 1, rest.holds_commit_point && !commits};
      if (body_launches > kMaxUnrolled) {
        pieces.push_back({.repeats = trips, .pieces = cut(body)});
        return;
      }
      const int64_t group = kMaxUnrolled / body_launches;
      add_graph(pieces, {body.first, body.end, body.next_loop, group}, trips / group);
      add_graph(pieces, {body.first, body.end, body.next_loop, trips % group});
    });
    add_graph(pieces, rest);
    return pieces;
  }

 private:
  template <class Visit>
  void for_each_outer_loop(const Stretch stretch, Visit visit) const {
    int64_t done = stretch.first;
    for (size_t index = stretch.next_loop; index < variant_.loops.size(); ++index) {
      const plan::Loop& loop = variant_.loops[index];
      if (loop.first >= stretch.end) break;
      if (loop.first < done) continue;
      visit(Stretch{loop.first, loop.end, index + 1}, loop.trips);
      done = loop.end;
    }
  }

  /// With its loops unrolled. The count stops once it is too large.
  int64_t launches_in(const Stretch& stretch) const {
    constexpr int64_t kTooMany = kMaxUnrolled + 1;
    int64_t count = stretch.end - stretch.first;
    for_each_outer_loop(stretch, [&](const Stretch& body, int64_t trips) {
      count += std::min(trips, kTooMany) * launches_in(body) - (body.end - body.first);
    });
    return std::min(count, kTooMany);
  }

  void add_graph(std::vector<Replay::Piece>& pieces, const Stretch& stretch, int64_t repeats = 1) const {
    const bool reports = stretch.holds_commit_point && !variant_.checks.empty();
    if (stretch.trips > 0 && (stretch.first < stretch.end || reports))
      pieces.push_back({.repeats = repeats, .graph = instantiate(capture(stretch).get())});
  }

  std::shared_ptr<CUgraph_st> capture(const Stretch& stretch) const {
    // In the global mode, a capture would forbid allocation in the program's other threads.
    driver_.check(driver_.begin_capture(stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "capture a graph");
    CUgraph graph = nullptr;
    try {
      queue_(stretch);
    } catch (...) {
      if (driver_.end_capture(stream_, &graph) == CUDA_SUCCESS) driver_.graph_destroy(graph);
      throw;
    }
    driver_.check(driver_.end_capture(stream_, &graph), "capture a graph");
    return {graph, driver_.graph_destroy};
  }

  std::shared_ptr<CUgraphExec_st> instantiate(CUgraph graph) const {
    CUgraphExec instance = nullptr;
    driver_.check(driver_.graph_instantiate(&instance, graph, 0), "prepare the step's graph");
    return {instance, driver_.graph_instance_destroy};
  }

  const Driver& driver_;
  const plan::Variant& variant_;
  CUstream stream_;
  const std::function<void(const Stretch&)>& queue_;
};

}  // namespace

Replay::Replay(const Device& device, const plan::Variant& variant, const Stretch& whole, CUstream stream,
               const std::function<void(const Stretch&)>& queue)
    : driver_(device.driver()), pieces_(Cutter(driver_, variant, stream, queue).cut(whole)) {}

void Replay::launch(const std::vector<Piece>& pieces, CUstream stream) const {
  for (const Piece& piece : pieces) {
    for (int64_t repeat = 0; repeat < piece.repeats; ++repeat) {
      if (piece.graph)
        driver_.check(driver_.graph_launch(piece.graph.get(), stream), "launch the step's graph");
      launch(piece.pieces, stream);
    }
  }
}

}  // namespace gradplan::runtime::cuda
