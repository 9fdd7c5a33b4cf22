#pragma once

#include <string>

#include "plan/plan.h"

/// The plan verifier. It works from the launches' declarations alone, and shares no code with the compiler.
/// Each function needs a variant whose indices are in range, takes near-linear time, and throws UserError
/// for the first fault.
namespace gradplan::plan {

/// Proves all four of the following, each of which builds on those before it.
void verify(const Variant& variant);

/// Each access is within its buffer. Each read finds its bytes written, with the version that it means, on
/// every trip of its loops. The outputs, and each status that has checks, get written in full.
void verify_values(const Variant& variant);

/// No arena buffer's bytes are written through another buffer while it is needed.
void verify_memory(const Variant& variant);

/// Of two launches that touch one buffer, or arena buffers that share bytes, one ends before the other
/// starts, unless both only read.
void verify_streams(const Variant& variant);

/// A run can stop at each pause: no loop holds it, its output and its status are final, no state has been
/// written, and nothing has been touched that arrives only later.
void verify_pauses(const Variant& variant);

/// Replicas that run the variant enter the same collectives in the same order: all are on one stream, and the
/// only branch, at the commit point, is on a status that they have exchanged. Each touches just the bytes
/// that it declares.
void verify_collectives(const Plan& plan, const Variant& variant);

/// Only copies touch host memory, each moves a whole buffer the way that it says, and no two buffers share a
/// byte of the host arena. verify() proves their order, as it does that of any launch.
void verify_copies(const Plan& plan, const Variant& variant);

/// "launch 3 (model.py:12)" and "'relu' (model.py:11)", for messages.
std::string launch_name(const Variant& variant, int64_t launch);
std::string buffer_name(const Buffer& buffer);

/// Which loops hold each launch.
class LoopNest {
 public:
  explicit LoopNest(const Variant& variant);

  /// The outermost loop that holds the launch `inside` but not the launch `outside`, or null.
  const Loop* between(int64_t inside, int64_t outside) const;

 private:
  const std::vector<Loop>& loops_;
  std::vector<const Loop*> innermost_;  ///< For each launch.
  std::vector<const Loop*> parents_;    ///< For each loop.
};

}  // namespace gradplan::plan
