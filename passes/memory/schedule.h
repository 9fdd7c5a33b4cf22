#pragma once

#include <memory>

#include "ir/ir.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// The ways to order a fused function and to recompute its values, from the fastest to the smallest. A
/// repeated op repeats its random numbers, and reads the state from before the call. The function must
/// outlive it.
class Schedules {
 public:
  Schedules(const ir::Function& function, const Settings& settings);
  ~Schedules();

  size_t count() const;
  /// By the model of cost.h.
  double time(size_t index) const;
  /// An estimate of the arena, which knows nothing of kernels or of packing.
  int64_t peak_bytes(size_t index) const;
  std::unique_ptr<ir::Function> build(size_t index) const;

 private:
  friend void schedule(ir::Function& function, const Settings& settings);

  class OfBlock;
  const ir::Function& function_;
  std::unique_ptr<OfBlock> body_;
};

/// Takes the smallest of the schedules. No op may be merged with an equal one afterwards.
void schedule(ir::Function& function, const Settings& settings);

}  // namespace gradplan::passes
