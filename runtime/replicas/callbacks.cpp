#include "runtime/replicas/callbacks.h"

#include "plan/collectives.h"

namespace gradplan::runtime {
namespace {

class CallbackCommunicator final : public Communicator {
 public:
  explicit CallbackCommunicator(const gp_replicas& table)
      : Communicator(static_cast<int64_t>(table.rank), static_cast<int64_t>(table.count)), table_(table) {}

  void start(const Exchange& exchange) override {
    const auto& [kind, combiner, dtype, count, root] = exchange.collective;
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are string literals.
    const char* type_name = to_string(dtype).data();
    exchange_ = {static_cast<gp_collective>(kind),
                 static_cast<gp_combiner>(combiner),
                 type_name,
                 static_cast<size_t>(count),
                 static_cast<size_t>(root),
                 exchange.source,
                 exchange.target};
    check(table_.start(table_.context, &exchange_));
  }

  bool poll() override { return finish(false); }

  void wait() override {
    if (!finish(true)) Communicator::wait();
  }

 private:
  bool finish(bool may_block) const {
    int is_done = 0;
    check(table_.finish(table_.context, may_block ? 1 : 0, &is_done));
    return is_done != 0;
  }

  void check(int code) const { user_check(code == 0, "rank {} lost contact with the other ranks", rank()); }

  gp_replicas table_;
  gp_exchange exchange_{};
};

}  // namespace

std::shared_ptr<Communicator> make_communicator(const gp_replicas& table) {
  user_check(table.start != nullptr && table.finish != nullptr, "gp_replicas needs both of its callbacks");
  user_check(table.rank < table.count && table.count <= plan::kMaxReplicas,
             "there is no rank {} among {} replicas", table.rank, table.count);
  return std::make_shared<CallbackCommunicator>(table);
}

}  // namespace gradplan::runtime
