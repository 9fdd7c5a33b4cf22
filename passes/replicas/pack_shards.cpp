#include "passes/replicas/pack_shards.h"

#include "ir/builder.h"
#include "ir/collectives.h"

namespace gradplan::passes {
namespace {

using namespace ir;

Value stored(Builder& builder, const std::string& name, const std::function<Value()>& body) {
  const Value value = builder.add_with_regions(kFused, {[&] { return Values{body()}; }})[0];
  value->name = name;
  return value;
}

}  // namespace

Value in_rows(Value whole, int64_t replicas) {
  const int64_t elements = whole.type().elements();
  const int64_t length = ceil_div(elements, replicas);
  return reshape(pad(reshape(whole, {elements}), {0}, {replicas * length - elements}, {0}),
                 {replicas, length});
}

Values exchange_packed(std::span<const Op* const> members, const Values& operands) {
  const Op& first = *members[0];
  Builder& builder = operands[0].builder();
  const int64_t replicas = first.attributes.integer("replicas");
  const bool gathers = first.is(kGatherShards);
  if (members.size() == 1 && (gathers ? first.type() : operands[0].type()).elements() % replicas == 0)
    return {carrying(first.result()->name, builder.add_like(first, operands)[0])};

  std::string name;
  for (const Op* member : members) name += (name.empty() ? "" : "+") + member->result()->name;
  const auto pack = [&] {
    if (gathers) return concat(operands, 0);
    Values rows;
    for (const Value whole : operands) rows.push_back(in_rows(whole, replicas));
    return concat(rows, 1);
  };
  const Value packed = gathers && members.size() == 1 ? operands[0] : stored(builder, "bucket", pack);
  const Value exchanged =
      carrying(name, gathers ? gather_shards(packed, {replicas, packed.shape()[0]}, replicas)
                             : scatter_shards(packed, replicas));
  if (!gathers && members.size() == 1) return {exchanged};
  Values results;
  int64_t start = 0;
  for (const Op* member : members) {
    const int64_t length = (gathers ? member->operands[0] : member->result()).shape()[0];
    results.push_back(stored(builder, member->result()->name, [&] {
      const Value own = slice_axis(exchanged, gathers ? 1 : 0, start, start + length);
      if (!gathers) return own;
      return reshape(slice_axis(reshape(own, {replicas * length}), 0, 0, member->type().elements()),
                     member->type().shape);
    }));
    start += length;
  }
  return results;
}

}  // namespace gradplan::passes
