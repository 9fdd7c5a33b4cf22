#include "ir/host_memory.h"

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

OpDef host_copy(std::string_view name) {
  return {.name = name,
          .kind = OpKind::structure,
          .infer = [](const Op& op) { return types_of(op.operands); },
          .evaluate = [](const Op&, Tensors operands) { return *operands[0]; }};
}

Value copied_by(const OpDef& def, Value x) {
  const Value copy = apply(def, {x});
  copy->name = x->name;
  copy->layout = x->layout;
  return copy;
}

}  // namespace

const OpDef kToHost = host_copy("to_host");
const OpDef kFromHost = host_copy("from_host");

Value to_host(Value x) { return copied_by(kToHost, x); }

Value from_host(Value x) { return copied_by(kFromHost, x); }

}  // namespace gradplan::ir
