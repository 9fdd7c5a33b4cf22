#pragma once

#include <unordered_map>

#include "ir/ops.h"

/// Places where a run can stop and show the host a value. They count from 1 in program order, and cut a run
/// into *stretches*: stretch k follows pause k. An `input` or a `read` is *late* if it arrives only after a
/// pause. Until the schedule, a pause binds only by what it needs, and other work may lie on either side.
namespace gradplan::ir {

/// Its operands are the value, if it has one, and then the status of the first `checks` checks, if any.
extern const OpDef kPause;

/// Makes `value` the output `name`, final at this pause. With the null value, the run only stops.
void pause(Builder& builder, const std::string& name, Value value);

/// These are null for a pause that has none.
Value value_at(const Op& pause);
Value status_at(const Op& pause);

/// The pause that an `input` or a `read` arrives after. It is 0 if there is none, and for any other op.
int64_t arrival_of(const Op& op);
void set_arrival(Value given, int64_t pause);

int64_t count_pauses(const Block& body);

/// Throws UserError if a pause, or a check before it, needs something that arrives only after it.
void verify_pauses(const Block& body);

/// For each op of a function's body, the first pause that needs it.
class Deadlines {
 public:
  explicit Deadlines(const Block& body);

  /// 0 if no pause needs the op. A pause needs itself.
  int64_t operator[](const Op& op) const;

 private:
  std::unordered_map<const Op*, int64_t> pauses_;
};

}  // namespace gradplan::ir
