#pragma once

#include <nlohmann/json_fwd.hpp>
#include <unordered_map>

#include "ir/builder.h"

namespace gradplan::aten {

using Json = nlohmann::json;

/// The type that a node's result or a state declares. Unlike the IR's, it may have no elements.
TensorType declared_type(const Json& declaration);
inline bool is_empty(const TensorType& type) { return type.elements() == 0; }

/// The numbered tensors of one entry.
class Scope {
 public:
  explicit Scope(ir::Builder& builder) : builder_(builder) {}

  ir::Builder& builder() const { return builder_; }

  /// `value` is null for an empty tensor, and for a result that its operator does not provide.
  void define(const Json& declaration, ir::Value value);
  /// Gives a defined tensor another value of the same type.
  void replace(const Json& reference, ir::Value value);

  const TensorType& type(const Json& reference) const { return find(reference).type; }
  /// Null for an empty tensor. Throws UserError for a result that was not provided.
  ir::Value value(const Json& reference) const;

 private:
  struct Tensor {
    TensorType type;
    ir::Value value;
  };

  const Tensor& find(const Json& reference) const;

  ir::Builder& builder_;
  std::unordered_map<int64_t, Tensor> tensors_;
};

}  // namespace gradplan::aten
