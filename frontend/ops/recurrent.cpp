#include "frontend/ops/recurrent.h"

#include <span>

#include "frontend/ops/arguments.h"
#include "frontend/ops/searching.h"
#include "frontend/ops/views.h"
#include "ir/conditions.h"
#include "ir/indexing.h"
#include "ir/regions.h"

namespace gradplan::ops {
namespace {

/// Those of one layer in one direction. The last three may be None.
struct Weights {
  Value input;
  Value hidden;
  Value input_bias;
  Value hidden_bias;
  Value projection;
};

Weights name_weights(std::span<const Value> list, bool has_biases) {
  return {.input = list[0],
          .hidden = list[1],
          .input_bias = has_biases ? list[2] : Value(),
          .hidden_bias = has_biases ? list[3] : Value(),
          .projection = list.size() % 2 == 1 ? list.back() : Value()};
}

/// The next state, from the input's share of the gates.
Values advance(Cell cell, const Weights& weights, Value from_input, const Values& state) {
  const Value from_hidden = ops::linear(state[0], weights.hidden, weights.hidden_bias);
  if (cell == Cell::gru) {
    const Values x = ops::chunk(from_input, 3, -1);
    const Values h = ops::chunk(from_hidden, 3, -1);
    const Value candidate = ir::tanh(x[2] + ir::logistic(x[0] + h[0]) * h[2]);
    const Value keep = ir::logistic(x[1] + h[1]);
    return {candidate + keep * (state[0] - candidate)};
  }
  const Value sum = from_input + from_hidden;
  if (cell != Cell::lstm) return {cell == Cell::tanh ? ir::tanh(sum) : ir::relu(sum)};
  const Values gates = ops::chunk(sum, 4, -1);
  const Value kept = ir::logistic(gates[1]) * state[1];
  const Value candidate = ir::tanh(gates[2]);
  const Value memory = kept + ir::logistic(gates[0]) * candidate;
  const Value squashed = ir::tanh(memory);
  const Value shown = ir::logistic(gates[3]) * squashed;
  return {weights.projection ? ops::linear(shown, weights.projection, {}) : shown, memory};
}

/// The last state, then the output of each step. The inputs of all steps are multiplied at once.
Values run_layer(Cell cell, const Weights& weights, Value x, const Values& initial, bool reverse) {
  const auto step = [&](const Values& given) {
    Values next = advance(cell, weights, given.back(), {given.begin(), given.end() - 1});
    next.push_back(next.front());
    return next;
  };
  return ir::scan(x.builder(), x.shape()[0], initial, {ops::linear(x, weights.input, weights.input_bias)},
                  step, reverse);
}

/// Where the rows of packed sequences lie among their steps.
class Packing {
 public:
  Packing(Value batch_sizes, int64_t rows, int64_t batch) {
    ir::Builder& builder = batch_sizes.builder();
    const Shape grid{batch_sizes.shape()[0], batch};
    const Value ends = ops::cumsum(batch_sizes, 0);
    const Value starts = ends - batch_sizes;
    ir::check(batch_sizes, batch + 1, {}, "batch size");
    const Value total = ops::select(ends, 0, -1);
    ir::require(ir::eq(total, static_cast<double>(rows)),
                fmt::format("the batch sizes must add up to the {} packed rows, but give {{}}", rows), total);

    const Value sequences = ir::iota(builder, {DType::i64, grid}, 1);
    is_running = ir::lt(sequences, ir::broadcast(batch_sizes, grid, {0}));
    rows_ = ir::select(is_running, sequences + ir::broadcast(starts, grid, {0}), -1.0);
    const Value own = ir::iota(builder, {DType::i64, {rows}}, 0);
    const Value steps = ops::searchsorted(ends, own, true);
    const Value within = own - ir::gather(starts, steps, 0);
    places_ = steps * static_cast<double>(batch) + within;
  }

  /// With zeros where a sequence has ended.
  Value pad(Value x) const { return ops::unflatten(take(x, ops::flatten(rows_, 0, 1)), 0, rows_.shape()); }
  Value pack(Value x) const { return take(ops::flatten(x, 0, 1), places_); }

  Value is_running;  ///< By step and sequence.

 private:
  static Value take(Value x, Value rows) {
    return ir::gather(x, ir::broadcast(rows, {rows.shape()[0], x.shape()[1]}, {0}), 0);
  }

  Value rows_;
  Value places_;
};

/// As run_layer. A sequence keeps its state in the steps that it does not reach.
Values run_packed_layer(Cell cell, const Weights& weights, Value x, const Values& initial, bool reverse,
                        const Packing& packing) {
  const auto step = [&](const Values& given) {
    const Values state(given.begin(), given.end() - 2);
    Values next = advance(cell, weights, given.back(), state);
    for (size_t i = 0; i < next.size(); ++i)
      next[i] = ir::select(ir::broadcast(given[state.size()], next[i].shape(), {0}), next[i], state[i]);
    next.push_back(next.front());
    return next;
  };
  const Value from_input = packing.pad(ops::linear(x, weights.input, weights.input_bias));
  Values results =
      ir::scan(x.builder(), from_input.shape()[0], initial, {packing.is_running, from_input}, step, reverse);
  results.back() = packing.pack(results.back());
  return results;
}

}  // namespace

Values recurrent(Generator& generator, Value x, const Values& initial, const Values& weights,
                 const RecurrentOptions& options) {
  const Checker check("rnn", x);
  const int64_t directions = options.bidirectional ? 2 : 1;
  const size_t each = weights.size() / (options.layers * directions);
  check(each >= (options.has_biases ? 4 : 2), "{} weights are too few for {} layer(s)", weights.size(),
        options.layers);
  if (options.batch_first) x = ops::transpose(x, 0, 1);
  std::optional<Packing> packing;
  if (options.batch_sizes) packing.emplace(options.batch_sizes, x.shape()[0], initial[0].shape()[1]);

  std::vector<Values> last(initial.size());
  for (int64_t layer = 0; layer < options.layers; ++layer) {
    if (layer > 0) {
      x = ops::dropout(generator, x, options.dropout, true);
      generator.next_seed();
    }
    Values outputs;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t row = layer * directions + direction;
      Values state;
      for (const Value all : initial) state.push_back(ops::select(all, 0, row));
      const Weights own = name_weights(std::span(weights).subspan(row * each, each), options.has_biases);
      const Values results = packing ? run_packed_layer(options.cell, own, x, state, direction == 1, *packing)
                                     : run_layer(options.cell, own, x, state, direction == 1);
      for (size_t i = 0; i < last.size(); ++i) last[i].push_back(results[i]);
      outputs.push_back(results.back());
    }
    x = ops::cat(outputs, -1);
  }

  Values results{options.batch_first ? ops::transpose(x, 0, 1) : x};
  for (const Values& rows : last) results.push_back(ops::stack(rows, 0));
  return results;
}

}  // namespace gradplan::ops
