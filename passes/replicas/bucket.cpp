#include "passes/replicas/bucket.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "ir/collectives.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/cost.h"
#include "passes/memory/fetches.h"
#include "passes/replicas/pack_shards.h"

namespace gradplan::passes {
namespace {

using namespace ir;
using Ops = std::vector<const Op*>;

// More buckets shrink the last one, whose exchange overlaps no computation, but each adds a latency.
constexpr int64_t kBuckets = 8;
constexpr int64_t kMaxBucketBytes = int64_t{32} << 20;
// Shards are copied into their bucket, by one kernel that tests each member for each element.
constexpr int64_t kMaxPackedBytes = int64_t{4} << 20;
constexpr size_t kMaxPackedMembers = 16;

bool moves_shards(const Op& op) { return op.is(kGatherShards) || op.is(kScatterShards); }

int64_t whole_bytes(const Op& collective) {
  return std::max(collective.type().bytes(), collective.operands[0].type().bytes());
}

bool is_heavy(const Op& op) {
  const auto contracts = [](const auto& inner) { return inner->def->kind == OpKind::contraction; };
  return is_loop(op) || (op.is(kFused) && std::ranges::any_of(op.regions[0], contracts));
}

/// The ops other than collectives. An op that waits for a collective goes to the end, unless a heavy op or a
/// pause needs it. So do all other effects, which keeps their order. Nothing waits for a fetch, which the
/// schedule pass places.
Ops order_around_collectives(const Block& body, const Fetches& fetches) {
  std::unordered_set<const Op*> urgent;
  for (const auto& op : std::views::reverse(body)) {
    if (is_heavy(*op) || op->is(kPause)) urgent.insert(op.get());
    if (urgent.contains(op.get())) for_each_use(*op, [&](Value x) { urgent.insert(&x.op()); });
  }
  std::unordered_set<const Op*> late;
  Ops order;
  for (const auto& op : body) {
    const auto waits = [&](Value x) {
      return (is_collective(x.op()) && !fetches.feeders.contains(x.op())) || late.contains(&x.op());
    };
    if (is_collective(*op)) continue;
    if (!urgent.contains(op.get()) && (op->results.empty() || std::ranges::any_of(uses_of(*op), waits)))
      late.insert(op.get());
    order.push_back(op.get());
  }
  std::ranges::stable_partition(order, [&](const Op* op) { return !late.contains(op); });
  return order;
}

class Bucketer {
 public:
  Bucketer(Rewriter& rewriter, const Settings& settings)
      : rewriter_(rewriter),
        traits_(settings.traits),
        fetches_(rewriter.old_body()),
        order_(order_around_collectives(rewriter.old_body(), fetches_)),
        deadlines_(rewriter.old_body()) {
    int64_t total = 0;
    int64_t sharded = 0;
    for (const auto& op : rewriter.old_body())
      sharded += op->is(kScatterShards) || op->is(kGatherShards) ? whole_bytes(*op) : 0;
    packed_bytes_ = std::min(sharded / (2 * kBuckets), kMaxPackedBytes);
    for (const auto& op : rewriter.old_body()) {
      if (!is_collective(*op)) continue;
      takers_[op->operands[0]].push_back(op.get());
      if (!shares_bucket(*op)) continue;
      ++bucket_for(*op).to_come;
      total += takes_bucket(*op) ? op->type().bytes() : 0;
    }
    full_bytes_ = std::min(std::max(total / kBuckets, settings.memory.min_bytes / 2), kMaxBucketBytes);
    put_fetches_first();
    for (size_t position = 0; position < order_.size(); ++position)
      for_each_use(*order_[position], [&](Value x) { first_uses_.emplace(x, position); });
  }

  void run() {
    for (position_ = 0; position_ < order_.size(); ++position_) {
      const Op& op = *order_[position_];
      for (const Value use : uses_of(op)) demand(use.op());
      rewriter_.rewrite(op);
      offer_results(op);
    }
  }

 private:
  /// The collectives of one kind that are ready, and have not started.
  struct Bucket {
    Ops members;
    int64_t bytes = 0;
    int64_t to_come = 0;
  };

  /// In the order of their first uses, so that a bucket's members are needed at about the same time.
  void put_fetches_first() {
    Ops first;
    IdSet taken;
    const std::function<void(Value)> take = [&](Value value) {
      const Op& op = value.op();
      if (!fetches_.feeders.contains(op) || !taken.insert(op)) return;
      for (const Value use : uses_of(op)) take(use);
      if (!is_collective(op)) first.push_back(&op);
    };
    for (const Op* op : order_) {
      for_each_use(*op, [&](Value use) {
        if (use.is(kGatherShards)) take(use);
      });
    }
    std::erase_if(order_, [&](const Op* op) { return taken.contains(*op); });
    order_.insert(order_.begin(), first.begin(), first.end());
  }

  /// Shards do if copying them in and out is quicker than to start a collective.
  bool shares_bucket(const Op& op) const {
    if (!moves_shards(op)) return takes_bucket(op);
    return 2 * whole_bytes(op) <= packed_bytes_ &&
           4 * static_cast<double>(whole_bytes(op)) * traits_.byte_time < exchange_time(0, traits_);
  }

  /// What a pause needs goes apart, so that the pause waits for nothing else.
  Bucket& bucket_for(const Op& op) {
    if (moves_shards(op)) {
      return buckets_[{deadlines_[op], fmt::format("{} {} {}", op.def->name, to_string(op.type().dtype),
                                                   fetches_.feeders.contains(op))}];
    }
    const std::string kind =
        op.is(kAllReduce) ? fmt::format("{} {}", op.attributes.text("combiner"), to_string(op.type().dtype))
                          : std::to_string(op.attributes.integer("root"));
    return buckets_[{deadlines_[op], kind}];
  }

  void offer_results(const Op& op) {
    for (const Value result : op.all_results()) {
      if (!takers_.contains(result)) continue;
      for (const Op* collective : takers_.at(result)) add(*collective);
    }
  }

  void add(const Op& collective) {
    if (!shares_bucket(collective)) {
      start({&collective});
      return;
    }
    Bucket& bucket = bucket_for(collective);
    bucket.members.push_back(&collective);
    bucket.bytes += whole_bytes(collective);
    const bool is_full = moves_shards(collective)
                             ? bucket.bytes >= packed_bytes_ || bucket.members.size() == kMaxPackedMembers
                             : bucket.bytes >= full_bytes_;
    if (--bucket.to_come > 0 && !is_full) return;
    bucket.bytes = 0;
    start(std::exchange(bucket.members, {}));
  }

  /// Starts a collective whose result is needed now. It takes along only those that are needed as soon, since
  /// the step waits for it.
  void demand(const Op& op) {
    if (!is_collective(op) || started_.contains(&op)) return;
    demand(op.operands[0].op());
    if (started_.contains(&op)) return;
    size_t horizon = position_;
    while (horizon < order_.size() && !is_heavy(*order_[horizon])) ++horizon;
    Bucket& bucket = bucket_for(op);
    Ops leaving;
    for (const Op* member : std::exchange(bucket.members, {})) {
      const auto use = first_uses_.find(member->result());
      const bool leaves = member == &op || (use != first_uses_.end() && use->second <= horizon);
      (leaves ? leaving : bucket.members).push_back(member);
      if (leaves) bucket.bytes -= whole_bytes(*member);
    }
    start(leaving);
  }

  void start(const Ops& members) {
    Values operands;
    for (const Op* member : members) operands.push_back(rewriter_[member->operands[0]]);
    rewriter_.builder().location = members.back()->location;
    const Values results = moves_shards(*members[0]) ? exchange_packed(members, operands)
                                                     : rewriter_.builder().add_like(*members[0], operands);
    for (size_t i = 0; i < members.size(); ++i) {
      results[i]->name = members[i]->result()->name;
      rewriter_.replace(members[i]->result(), results[i]);
      started_.insert(members[i]);
    }
    for (const Op* member : members) offer_results(*member);
  }

  Rewriter& rewriter_;
  TargetTraits traits_;
  Fetches fetches_;
  Ops order_;
  Deadlines deadlines_;
  size_t position_ = 0;
  ValueMap<size_t> first_uses_;
  ValueMap<Ops> takers_;  ///< The collectives that take each value.
  std::map<std::pair<int64_t, std::string>, Bucket> buckets_;
  int64_t full_bytes_ = 0;
  int64_t packed_bytes_ = 0;  ///< The same for shards.
  std::unordered_set<const Op*> started_;
};

}  // namespace

void bucket_collectives(Function& function, const Settings& settings) {
  if (std::ranges::none_of(function.body, [](const auto& op) { return is_collective(*op); })) return;
  for (const auto& op : function.body) {
    user_check(!is_collective(*op) || op->operands.size() == 1, op->location,
               "{}: run the replicate pass first", op->def->name);
  }
  Rewriter rewriter(function);
  Bucketer(rewriter, settings).run();
}

}  // namespace gradplan::passes
