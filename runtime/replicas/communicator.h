#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "plan/plan.h"

namespace gradplan::runtime {

/// A collective with its memory. For one that works in place, the two addresses are the same.
struct Exchange {
  /// Takes the addresses of a launch's arguments.
  static Exchange of(const plan::Collective& collective, std::span<void* const> arguments) {
    return {collective, arguments[0], arguments[collective.is_in_place() ? 0 : 1]};
  }

  plan::Collective collective;
  const void* source = nullptr;
  void* target = nullptr;
};

/// All of the replicas throw it at the same point, so none is left waiting.
class SharedFailure : public UserError {
 public:
  using UserError::UserError;
};

/// One replica's way to the others, for host memory. A transport implements the three virtual functions, and
/// is given one exchange at a time. Each throws UserError if contact is lost, and the communicator is then of
/// no more use.
class Communicator {
 public:
  Communicator(int64_t rank, int64_t size) : rank_(rank), size_(size), words_(size) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }

  virtual void start(const Exchange& exchange) = 0;
  /// Whether the exchange has ended. It may need these calls to make progress.
  virtual bool poll() = 0;
  /// Returns when it has.
  virtual void wait();

  /// Returns when `is_done` holds. It leaves the core to others, and throws UserError after `timeout`.
  void await(const std::function<bool()>& is_done) const;

  // Each of these is a whole exchange.
  void broadcast(std::span<std::byte> bytes, int64_t root);
  void all_gather(std::span<const std::byte> own, std::span<std::byte> all);
  /// Each replica's word, until the next call.
  std::span<const uint64_t> all_gather(uint64_t word);
  /// Throws SharedFailure unless all give the same word. The message is "rank 1 `differs` rank 0`advice`".
  void expect_same(uint64_t word, std::string_view differs, std::string_view advice);

  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  /// If set, await() calls it every so often with the time that it has waited.
  std::function<void(std::chrono::duration<double>)> on_delay;

 private:
  int64_t rank_;
  int64_t size_;
  uint64_t word_ = 0;
  std::vector<uint64_t> words_;
};

}  // namespace gradplan::runtime
