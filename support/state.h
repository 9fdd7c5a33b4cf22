#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "support/tensor_type.h"

namespace gradplan {

/// What a state tensor is for, which decides how a run sets, loads and saves it.
enum class StateRole : uint8_t {
  parameter,       ///< Trained. A state file must hold it.
  buffer,          ///< Part of the model but not trained, such as running statistics.
  optimizer,       ///< Starts fresh if a state file omits it.
  hyperparameter,  ///< A scalar that `--set` may change, such as `lr`.
  counter,         ///< Counts calls, such as the random counter. Starts fresh if omitted.
  seed,            ///< An i64 scalar that holds the run's seed.
};

std::string_view to_string(StateRole role);
std::optional<StateRole> parse_state_role(std::string_view name);

/// A state tensor's first value. Random ones are drawn when a run starts, from its seed.
struct Initializer {
  enum class Kind : uint8_t {
    constant,  ///< Every element is `a`.
    uniform,   ///< Between `a` and `b`.
    normal,    ///< Mean `a`, standard deviation `b`.
  };
  Kind kind = Kind::constant;
  double a = 0;
  double b = 0;

  bool operator==(const Initializer&) const = default;
};

std::string_view to_string(Initializer::Kind kind);
std::optional<Initializer::Kind> parse_initializer_kind(std::string_view name);

/// A tensor that lives across calls and is shared by every entry.
struct StateVariable {
  std::string name;
  TensorType type;
  StateRole role = StateRole::parameter;
  Initializer initializer;
  /// If not empty, the replicas share a tensor of this shape between them: each holds the next
  /// `type.shape[0]` of its row-major elements, and zeros past their end.
  Shape whole_shape;
  bool is_on_host = false;  ///< It lies in pinned host memory, and a GPU's step copies it in and out.

  bool is_sharded() const { return !whole_shape.empty(); }
  /// What it is to the user, and in files.
  TensorType whole_type() const { return is_sharded() ? TensorType{type.dtype, whole_shape} : type; }
  bool operator==(const StateVariable&) const = default;
};

}  // namespace gradplan
