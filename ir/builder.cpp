#include "ir/builder.h"

#include <utility>

#include "ir/ops.h"

namespace gradplan::ir {

Builder::Builder(Function& function) : function_(function), block_(&function.body), open_blocks_{block_} {
  internal_check(function.builder == nullptr, "a builder is already open on @{}", function.name);
  function.builder = this;
}

Builder::~Builder() { function_.builder = nullptr; }

Values Builder::add(const OpDef& def, Values operands, Attributes attributes,
                    std::optional<TensorType> type) {
  auto op = std::make_unique<Op>(
      Op{.def = &def, .operands = std::move(operands), .attributes = std::move(attributes)});
  if (type) op->results.push_back({.type = std::move(*type)});
  return append(std::move(op));
}

Values Builder::add_with_regions(const OpDef& def, const std::vector<RegionBody>& bodies, Values operands,
                                 Attributes attributes) {
  auto op = std::make_unique<Op>(
      Op{.def = &def, .operands = std::move(operands), .attributes = std::move(attributes)});
  op->regions.resize(bodies.size());
  const Location own_location = location;
  for (size_t i = 0; i < bodies.size(); ++i) {
    Block* const outer = std::exchange(block_, &op->regions[i]);
    open_blocks_.push_back(block_);
    Values yielded = bodies[i]();
    location = own_location;
    add(kYield, std::move(yielded));
    open_blocks_.pop_back();
    block_ = outer;
  }
  return append(std::move(op));
}

Values Builder::add_like(const Op& op, Values operands) {
  return add(*op.def, std::move(operands), op.attributes,
             op.def->declares_type ? std::optional(op.type()) : std::nullopt);
}

Values Builder::append(std::unique_ptr<Op> op) {
  op->function = &function_;
  op->location = location;
  for (const Value operand : op->operands) {
    internal_check(operand && operand.op().function == &function_, "{} has a null or foreign operand",
                   op->def->name);
  }
  Types types = infer_types(*op);
  op->results.clear();
  for (TensorType& type : types) op->results.push_back({.op = op.get(), .type = std::move(type)});
  assign_ids(*op);
  std::optional<Values> folded = adopt(op);
  return folded ? std::move(*folded) : block_->back()->all_results();
}

std::optional<Values> Builder::adopt(std::unique_ptr<Op>& op) {
  std::optional<Values> folded = folder ? folder(*op) : std::nullopt;
  if (!folded) block_->push_back(std::move(op));
  return folded;
}

}  // namespace gradplan::ir
