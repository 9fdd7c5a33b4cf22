#pragma once

#include "frontend/ops/random.h"

/// torch.nn's recurrent layers, as loops that stay rolled. The rules of ops.h apply.
namespace gradplan::ops {

enum class Cell : uint8_t { tanh, relu, gru, lstm };

struct RecurrentOptions {
  Cell cell = Cell::tanh;
  int64_t layers = 1;
  bool has_biases = true;
  bool bidirectional = false;
  bool batch_first = false;
  double dropout = 0;  ///< Between the layers.
  /// For packed sequences, how many of them reach each step. Then the input and the output have only their
  /// rows.
  Value batch_sizes;
};

/// `initial` is h, and for an LSTM also c, each with a row for every layer and direction. `weights` are in
/// the order of the module's parameters. Gives the output of each step, then the last values of `initial`.
Values recurrent(Generator& generator, Value x, const Values& initial, const Values& weights,
                 const RecurrentOptions& options);

}  // namespace gradplan::ops
