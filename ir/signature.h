#pragma once

#include "ir/ops.h"

namespace gradplan::ir {

inline std::vector<TensorType> input_types(const Function& function) {
  std::vector<TensorType> types;
  for (const auto& op : function.body) {
    if (op->is(kInput)) types.push_back(op->type());
  }
  return types;
}

}  // namespace gradplan::ir
