#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/attributes.h"
#include "support/error.h"
#include "support/state.h"
#include "support/tensor_type.h"

/// SSA over immutable tensors with static shapes. docs/ir.md is the reference.
namespace gradplan::ir {

class Builder;
struct Function;
struct Op;
struct OpDef;

/// A tensor that an op defines.
struct Result {
  Op* op = nullptr;
  TensorType type;
  std::string name;  ///< A hint for people. It need not be unique.
  Ints layout;       ///< If the value is stored: its axes from outermost to innermost. Empty means row-major.
  bool is_recomputed = false;  ///< It repeats earlier work to save memory. For reports only.
  uint32_t id = 0;             ///< Its op's id plus its position among the results.
};

/// A handle to a Result. The null handle stands for "none", which autodiff reads as a symbolic zero.
class Value {
 public:
  Value() = default;
  explicit Value(Result* result) : result_(result) {}

  explicit operator bool() const { return result_ != nullptr; }
  bool operator==(const Value&) const = default;
  Result* operator->() const { return result_; }

  Op& op() const { return *result_->op; }
  const TensorType& type() const { return result_->type; }
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int64_t rank() const { return type().rank(); }
  /// Whether an op of this kind defines the value.
  bool is(const OpDef& def) const;
  /// The builder that is open on this value's function.
  Builder& builder() const;

  struct Hash {
    size_t operator()(Value value) const { return std::hash<Result*>()(value.result_); }
  };

 private:
  Result* result_ = nullptr;
};

using Values = std::vector<Value>;
template <class T>
using ValueMap = std::unordered_map<Value, T, Value::Hash>;

/// Ops in program order. An op may use the results of earlier ops in its own block and the enclosing ones.
using Block = std::vector<std::unique_ptr<Op>>;

struct Op {
  const OpDef* def = nullptr;
  Function* function = nullptr;
  Values operands;
  Attributes attributes;
  std::vector<Block> regions;  ///< Each ends with a `yield`.
  mutable std::vector<Result> results;
  Location location;
  uint32_t id = 0;  ///< Unique in its function, for the tables of tables.h.

  bool is(const OpDef& other) const { return def == &other; }
  Value result(size_t index = 0) const { return Value(&results[index]); }
  Values all_results() const;
  const TensorType& type() const { return results.front().type; }
};

inline bool Value::is(const OpDef& def) const { return op().is(def); }

/// One entry for one set of shapes. Its `input`, `read`, `write` and `output` ops are its interface.
struct Function {
  std::string name;
  Block body;
  std::map<std::string, int64_t> sizes;  ///< The named sizes that it was built with, for messages.
  Builder* builder = nullptr;            ///< Set while a Builder is open.
  uint32_t ids = 0;                      ///< Every id of an op or a result is below this.
};

/// Gives an op and its results the next ids of its function.
void assign_ids(Op& op);

/// Functions that share a name are the variants of one entry.
struct Module {
  std::vector<StateVariable> state;
  std::vector<std::unique_ptr<Function>> functions;

  Function& add_function(std::string name);
  const StateVariable* find_state(std::string_view name) const;
};

/// Calls `visit` with each operand of `op` and of the ops in its regions.
void for_each_use(const Op& op, const std::function<void(Value)>& visit);

/// The value's axes from outermost to innermost, spelled out even if it is row-major.
Ints layout_of(Value value);

}  // namespace gradplan::ir
