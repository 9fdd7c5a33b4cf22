#include "passes/padding/samples.h"

#include <algorithm>

#include "ir/op_def.h"
#include "ir/regions.h"

namespace gradplan::passes {
namespace {

using namespace ir;

size_t index_of(Value value) { return value.operator->() - value.op().results.data(); }

bool are_alike(const Op& a, const Op& b) {
  const auto same_kind = [](const Result& x, const Result& y) {
    return x.type.dtype == y.type.dtype && x.type.rank() == y.type.rank();
  };
  return a.def == b.def && std::ranges::equal(a.results, b.results, same_kind) &&
         std::ranges::equal(a.regions, b.regions, {}, &Block::size, &Block::size) &&
         std::ranges::equal(a.attributes.entries(), b.attributes.entries(), {}, &Attributes::Entry::first,
                            &Attributes::Entry::first);
}

}  // namespace

void refuse_padding(const Op& op, std::string_view reason) {
  user_error(op.location, "{} cannot serve several sizes: {}", op.def->name, reason);
}

Samples::Samples(const std::vector<Function*>& functions) : count_(functions.size()) {
  const std::vector<Op*> firsts = all_ops(functions[0]->body);
  for (const Function* function : functions) {
    const std::vector<Op*> ops = all_ops(function->body);
    const auto same_value = [&](Value a, Value b) {
      return peers_.at(&a.op()).back() == &b.op() && index_of(a) == index_of(b);
    };
    for (size_t i = 0; i < firsts.size(); ++i) {
      const Op& op = *firsts[i];
      const bool is_cut_short = i + 1 == std::min(ops.size(), firsts.size()) && ops.size() != firsts.size();
      if (is_cut_short || !are_alike(op, *ops[i]) ||
          !std::ranges::equal(op.operands, ops[i]->operands, same_value))
        refuse_padding(op, "this is computed in another way for some of them");
      peers_[&op].push_back(ops[i]);
    }
  }
}

Series Samples::length(Value value, int64_t axis) const {
  Series series;
  for (const Op* op : peers(value.op())) series.push_back(op->results[index_of(value)].type.shape[axis]);
  return series;
}

bool Samples::varies(Value value) const {
  return std::ranges::any_of(peers(value.op()), [&](const Op* op) {
    return op->results[index_of(value)].type.shape != value.shape();
  });
}

bool Samples::has_varying_shapes(const Op& op) const {
  const auto is_varying = [&](Value value) { return varies(value); };
  return std::ranges::any_of(op.operands, is_varying) || std::ranges::any_of(op.all_results(), is_varying);
}

bool Samples::varies(const Op& op, std::string_view attribute) const {
  const auto key_of = [&](const Op& peer) {
    std::string key;
    append_key(key, peer.attributes.at(attribute));
    return key;
  };
  const std::string own = key_of(op);
  return std::ranges::any_of(peers(op), [&](const Op* peer) { return key_of(*peer) != own; });
}

Series Samples::attribute(const Op& op, std::string_view name, int64_t index) const {
  Series series;
  for (const Op* peer : peers(op))
    series.push_back(index < 0 ? peer->attributes.integer(name) : peer->attributes.ints(name)[index]);
  return series;
}

}  // namespace gradplan::passes
