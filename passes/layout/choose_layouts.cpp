#include "passes/layout/choose_layouts.h"

#include <ranges>

#include "ir/attention.h"
#include "ir/axes.h"
#include "ir/mix.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "passes/lower/mix_precision.h"

namespace gradplan::passes {
namespace {

using namespace ir;

constexpr int64_t kChannels = 1;

/// For each axis of an operand, the result's axis that steps through the same elements, or kNoAxis.
Ints axis_map(const AxisLinks& links, const Op& op, size_t operand) {
  Ints map(op.operands[operand].rank(), kNoAxis);
  for (const AxisLink& link : links) {
    if (link.kind != AxisLink::Kind::outermost && link.operand_axes[operand] != kNoAxis)
      map[link.operand_axes[operand]] = link.result_axis;
  }
  return map;
}

Values images_of(const Op& op) {
  if (op.is(kConv) || op.is(kConvInputGrad)) return {op.operands[0], op.result()};
  return op.is(kConvWeightGrad) ? op.operands : Values();
}

/// Two values that would like their matching axes innermost.
struct Link {
  Value from;
  Value to;
  Ints axes;  ///< For each axis of `from`, the one of `to`, or kNoAxis.
};

/// In program order.
void collect_links(const Block& block, std::vector<Link>& links) {
  const auto link_alike = [&](Value from, Value to) {
    links.push_back({from, to, axis_range(0, from.rank())});
  };
  for (const auto& op : block) {
    const int64_t first_chunk = op->is(kChunked) ? op->attributes.integer("carried") : INT64_MAX;
    for (int64_t i = first_chunk; i < std::ssize(op->operands); ++i)
      link_alike(op->operands[i], op->regions[0][i]->result());
    for (const Block& region : op->regions) collect_links(region, links);
    for (int64_t i = first_chunk; i < std::ssize(op->results); ++i)
      link_alike(yielded_by(op->regions[0])[i], op->result(i));
    // A product packs its operands, or chooses their layouts itself.
    if (!op->def->axes || op->operands.empty() || is_product(*op)) continue;
    const AxisLinks axes = op->def->axes(*op);
    for (size_t i = 0; i < op->operands.size(); ++i)
      links.push_back({op->operands[i], op->result(), axis_map(axes, *op, i)});
  }
}

/// Stores a transpose's operand in the transposed order, if it is made row by row, so that this costs
/// nothing. A library can then take attention's heads, and their gradients, as one matrix.
void store_transposed(const Op& transpose) {
  const Ints& permutation = transpose.attributes.ints("permutation");
  Value source = transpose.operands[0];
  Values copies{source};
  while (source.is(kConvert)) copies.push_back(source = source.op().operands[0]);
  const bool is_free =
      source.is(kAttentionPart) || source.is(kConcat) || source.op().def->kind == OpKind::elementwise;
  if (!is_free || (!source->layout.empty() && source->layout != permutation) ||
      permutation.back() != source.rank() - 1)
    return;
  for (const Value copy : copies) copy->layout = permutation;
}

}  // namespace

void choose_layouts(Function& function, const TargetTraits& traits) {
  const std::vector<Op*> ops = all_ops(function.body);
  ValueMap<int64_t> innermost;
  const auto wish = [&](Value value, int64_t axis) {
    if (axis != kNoAxis && axis < value.rank() && value.shape()[axis] > 1) innermost.emplace(value, axis);
  };
  for (const Op* op : ops) {
    for (const Value image : images_of(*op)) wish(image, kChannels);
    // A narrow copy of a weight is made anyway, so it may as well match the image.
    if (op->is(kConv) && op->operands[1].is(kConvert) && traits.reads_operands_unpacked)
      wish(op->operands[1], kChannels);
    if (op->is(kConvWeightGrad) && traits.reads_operands_unpacked) wish(op->result(), kChannels);
    if (!op->is(kMix)) continue;
    if (op->type().rank() > 0) innermost.emplace(op->result(), op->type().rank() - 1);
    if (!op->attributes.ints("axes").empty()) wish(op->operands[0], op->type().rank() - 1);
  }
  std::vector<Link> links;
  if (!innermost.empty()) collect_links(function.body, links);
  for (const Link& link : links) {
    if (innermost.contains(link.from)) wish(link.to, link.axes[innermost[link.from]]);
  }
  for (const Link& link : std::views::reverse(links)) {
    if (innermost.contains(link.to) && !link.to.is(kMix))
      wish(link.from, position_of(link.axes, innermost[link.to]));
  }

  for (const Op* op : ops) {
    for (const Value result : op->all_results()) {
      const bool chosen = innermost.contains(result) && op->def->kind != OpKind::source && !op->is(kScan);
      result->layout = chosen ? layout_with_innermost(result.rank(), innermost[result]) : Ints();
    }
    if (traits.reads_operands_unpacked && op->is(kTranspose) && op->type().rank() > 0) store_transposed(*op);
    if (op->is(kOutput) || op->is(kWrite) || (op->is(kPause) && value_at(*op)))
      op->operands[0]->layout.clear();
    for (int64_t i = 0; is_loop(*op) && i < op->attributes.integer("carried"); ++i) {
      for (const Value value : {op->result(i), op->regions[0][i]->result(), yielded_by(op->regions[0])[i]})
        value->layout.clear();
    }
  }
}

Ints layout_with_innermost(int64_t rank, int64_t axis) {
  if (axis == rank - 1) return {};
  Ints layout = other_axes(rank, {axis});
  layout.push_back(axis);
  return layout;
}

}  // namespace gradplan::passes
