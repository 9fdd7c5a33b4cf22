#pragma once

#include <span>
#include <vector>

#include "plan/plan.h"
#include "support/pages.h"

namespace gradplan::runtime {

/// Stands between a caller, whose tensors have their true shapes, and a variant that serves ranges of sizes.
/// It allocates only when it is made.
class PaddedCalls {
 public:
  explicit PaddedCalls(const plan::Variant& variant);

  /// Gives what the variant takes. Throws UserError if a size is outside its range.
  std::span<const void* const> pad(std::span<const void* const> inputs);
  /// The latest inputs are about to run. Others may be padded before their outputs are taken.
  void start() { started_sizes_ = sizes_; }
  /// Gives where the variant writes.
  std::span<void* const> redirect(std::span<void* const> outputs);
  void crop(std::span<void* const> outputs);

 private:
  /// A slot that varies.
  struct Stage {
    plan::Space space;
    int64_t slot;
    Pages padded;
    Shape shape;
    std::vector<int64_t> strides;
  };

  const plan::Slot& resize(Stage& stage, std::span<const int64_t> sizes) const;

  const plan::Variant& variant_;
  std::vector<Stage> stages_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> started_sizes_;
  std::vector<const void*> inputs_;
  std::vector<void*> outputs_;
};

}  // namespace gradplan::runtime
