#include "passes/simplify/equal_scans.h"

#include "ir/builder.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// `own` numbers the values that the regions have defined so far. Any other value goes by its id.
void append_structure(std::string& key, const Op& op, ValueMap<int64_t>& own) {
  key += op.def->name;
  append_key(key, std::ssize(op.operands));
  for (const Value operand : op.operands) {
    const auto found = own.find(operand);
    append_key(key, found != own.end() ? -1 - found->second : int64_t{operand->id});
  }
  for (const AttributeSpec& spec : op.def->attributes) append_key(key, op.attributes.at(spec.name));
  for (const Block& region : op.regions) {
    append_key(key, std::ssize(region));
    for (const auto& inner : region) append_structure(key, *inner, own);
  }
  for (const Value result : op.all_results()) {
    key += static_cast<char>(result.dtype());
    append_key(key, result.shape());
    own.emplace(result, std::ssize(own));
  }
}

}  // namespace

const Op& EqualScans::first_like(const Op& scan) {
  std::string key;
  ValueMap<int64_t> own;
  append_structure(key, scan, own);
  return *scans_[&scan.function->builder->block()].try_emplace(std::move(key), &scan).first->second;
}

}  // namespace gradplan::passes
