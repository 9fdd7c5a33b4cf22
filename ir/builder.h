#pragma once

#include <functional>
#include <optional>

#include "ir/op_def.h"

namespace gradplan::ir {

/// Appends ops to a function. While it is open, the functions of ops.h build through it.
class Builder {
 public:
  /// Sees each op before it is appended, and may give the values to use in its place.
  using Folder = std::function<std::optional<Values>(const Op&)>;

  explicit Builder(Function& function);
  ~Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  /// Builds an op at the current location. `type` is for ops that declare theirs. Throws UserError if the
  /// op is ill-typed.
  Values add(const OpDef& def, Values operands, Attributes attributes = {},
             std::optional<TensorType> type = std::nullopt);

  /// Builds a region's ops, and returns the values to yield.
  using RegionBody = std::function<Values()>;
  /// Builds an op with regions.
  Values add_with_regions(const OpDef& def, const std::vector<RegionBody>& bodies, Values operands = {},
                          Attributes attributes = {});

  /// Builds an op like `op` on other operands.
  Values add_like(const Op& op, Values operands);

  /// Appends an op that was taken out of this function, unless the folder replaces it. Then the op stays with
  /// the caller, and the values that replace it are returned.
  std::optional<Values> adopt(std::unique_ptr<Op>& op);

  /// The function's body, then each region that is open within it.
  const std::vector<const Block*>& open_blocks() const { return open_blocks_; }
  /// Where new ops go.
  const Block& block() const { return *block_; }

  Location location;  ///< Given to each new op.
  Folder folder;

 private:
  Values append(std::unique_ptr<Op> op);

  Function& function_;
  Block* block_;
  std::vector<const Block*> open_blocks_;
};

}  // namespace gradplan::ir
