#include "ir/interpreter.h"

#include <barrier>
#include <future>

#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/non_finite.h"
#include "ir/ops/rules.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "support/failed_condition.h"
#include "support/non_finite.h"

namespace gradplan::ir {
namespace {

[[noreturn]] void fail_check(const Op& op, int64_t position, int64_t value) {
  if (const auto dtype = op.is(kCheckCondition) || op.is(kReport) ? shown_dtype(op) : std::nullopt) {
    user_error(op.location, "{}",
               describe_failed_condition(op.attributes.text("subject"), *dtype, value,
                                         fmt::format(" at position {}", position)));
  }
  if (op.is(kCheckNonFinite) || op.attributes.integer("limit") == 0) {
    user_error(op.location, "{} is {} at position {}", op.attributes.text("subject"),
               value_of(static_cast<NonFinite>(value)), position);
  }
  user_error(op.location, "{} {} at position {} is out of range: it must be from 0 to {}",
             op.attributes.text("subject"), value, position, op.attributes.integer("limit") - 1);
}

void run_check(const Op& op, const Tensor& checked) {
  for (int64_t position = 0; position < std::ssize(checked.elements); ++position) {
    const int64_t value = checked.elements[position].integer;
    const bool in_range = value >= 0 && value < op.attributes.integer("limit");
    if (!in_range && !contains(op.attributes.ints("ignored"), value)) fail_check(op, position, value);
  }
}

void run_check_non_finite(const Op& op, const Tensor& firsts) {
  for (const Scalar& each : firsts.elements) {
    if (each.integer != 0) fail_check(op, each.integer / kNonFiniteKinds, each.integer % kNonFiniteKinds);
  }
}

void run_check_condition(const Op& op, const Tensor& faults, const Tensor& shown) {
  for (size_t i = 0; i < faults.elements.size(); ++i) {
    if (const int64_t fault = faults.elements[i].integer; fault != 0)
      fail_check(op, fault - 1, shown.elements[i].integer);
  }
}

const Tensor& bound(const Op& op, const NamedTensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  expect(found != tensors.end(), op, "no value was given for '{}'", name);
  expect_same_type(op, op.type(), found->second.type);
  return found->second;
}

/// Where the replicas, each on a thread of its own, show each other their operands.
class Meeting {
 public:
  explicit Meeting(size_t replicas) : shown_(replicas), barrier_(static_cast<ptrdiff_t>(replicas)) {}

  Tensor exchange(const Op& op, size_t index, const Tensor& operand, int64_t rank) {
    shown_[rank] = operand;
    barrier_.arrive_and_wait();
    std::vector<const Tensor*> by_replica;
    by_replica.reserve(shown_.size());
    // A replica that has failed gives no operand. Any values will do then, as the whole call fails.
    for (const Tensor& each : shown_)
      by_replica.push_back(each.type == operand.type && !each.elements.empty() ? &each : &operand);
    Tensor result = evaluate_collective(op, index, by_replica, rank);
    barrier_.arrive_and_wait();
    return result;
  }

  void leave() { barrier_.arrive_and_drop(); }

 private:
  std::vector<Tensor> shown_;
  std::barrier<> barrier_;
};

class Interpreter {
 public:
  Interpreter(const NamedTensors& inputs, const NamedTensors& state, Meeting& meeting, int64_t rank)
      : inputs_(inputs), state_(state), meeting_(meeting), rank_(rank) {}

  void run(const Block& block) {
    for (const auto& op : block) run(*op);
  }

  NamedTensors outputs;
  NamedTensors writes;

 private:
  void run(const Op& op) {
    std::vector<const Tensor*> operands;
    for (const Value operand : op.operands) operands.push_back(&values_.at(operand));
    if (op.def->evaluate) {
      values_[op.result()] = op.def->evaluate(op, operands);
    } else if (is_collective(op)) {
      for (size_t i = 0; i < operands.size(); ++i)
        values_[op.result(i)] = meeting_.exchange(op, i, *operands[i], rank_);
    } else if (op.def->body) {
      run_composite(op, operands);
    } else if (!op.regions.empty()) {
      std::vector<Tensor> results = run_regions(op, operands);
      for (size_t i = 0; i < op.results.size(); ++i) values_[op.result(i)] = std::move(results[i]);
    } else {
      run_boundary(op, operands);
    }
  }

  std::vector<Tensor> run_region(const Block& region, std::vector<Tensor> arguments = {}) {
    for (size_t i = 0; i < arguments.size(); ++i) values_[region[i]->result()] = std::move(arguments[i]);
    run(region);
    std::vector<Tensor> yielded;
    for (const Value value : yielded_by(region)) yielded.push_back(values_.at(value));
    return yielded;
  }

  std::vector<Tensor> run_regions(const Op& op, Tensors operands) {
    if (op.is(kCond)) return run_region(op.regions[operands[0]->elements[0].integer != 0 ? 0 : 1]);
    if (!op.is(kCustomVjp) && !is_loop(op)) return run_region(op.regions[0]);
    const int64_t passed = op.attributes.integer(is_loop(op) ? "carried" : "outputs");
    std::vector<Tensor> results;
    results.reserve(op.results.size());
    for (int64_t i = 0; i < std::ssize(op.results); ++i)
      results.push_back(i < passed ? *operands[i] : Tensor(op.results[i].type));
    const int64_t trips = is_loop(op) ? op.attributes.integer("trips") : 0;
    const bool reverse = op.is(kScan) && op.attributes.integer("reverse") != 0;
    for (int64_t trip = 0; trip < trips; ++trip)
      run_trip(op, operands, reverse ? trips - 1 - trip : trip, results);
    return results;
  }

  /// Where element `i` of one trip's part lies in the whole.
  static int64_t place_in(const Tensor& whole, int64_t axis, const Op& loop, int64_t trip, int64_t i) {
    const Shape& shape = whole.type.shape;
    const int64_t line = element_count({shape.begin() + axis, shape.end()});
    const int64_t run = line / loop.attributes.integer("trips");
    return i / run * line + trip * run + i % run;
  }

  void run_trip(const Op& loop, Tensors operands, int64_t trip, std::vector<Tensor>& results) {
    const int64_t carried = loop.attributes.integer("carried");
    std::vector<Tensor> arguments(results.begin(), results.begin() + carried);
    for (int64_t index = carried; index < std::ssize(operands); ++index) {
      std::vector<Scalar>& part = arguments.emplace_back(loop.regions[0][index]->type()).elements;
      for (int64_t i = 0; i < std::ssize(part); ++i)
        part[i] =
            operands[index]->elements[place_in(*operands[index], operand_axis(loop, index), loop, trip, i)];
    }
    std::vector<Tensor> yielded = run_region(loop.regions[0], std::move(arguments));
    std::move(yielded.begin(), yielded.begin() + carried, results.begin());
    for (int64_t index = carried; index < std::ssize(yielded); ++index) {
      const std::vector<Scalar>& part = yielded[index].elements;
      for (int64_t i = 0; i < std::ssize(part); ++i)
        results[index].elements[place_in(results[index], result_axis(loop, index), loop, trip, i)] = part[i];
    }
  }

  void run_boundary(const Op& op, Tensors operands) {
    expect(!op.is(kGrad), op, "must be expanded by the differentiate pass before it can be run");
    if (op.is(kInput)) values_[op.result()] = bound(op, inputs_, op.attributes.text("name"));
    if (op.is(kRead)) values_[op.result()] = bound(op, state_, op.attributes.text("state"));
    if (op.is(kOutput) || (op.is(kPause) && value_at(op))) outputs[op.attributes.text("name")] = *operands[0];
    if (op.is(kWrite)) writes[op.attributes.text("state")] = *operands[0];
    if (op.is(kCheck)) run_check(op, *operands[0]);
    if (op.is(kCheckCondition)) run_check_condition(op, *operands[0], *operands[1]);
    if (op.is(kCheckNonFinite)) run_check_non_finite(op, *operands[0]);
    if (op.is(kReport)) {
      const std::vector<Scalar>& status = operands[0]->elements;
      if (status[0].integer == op.attributes.integer("check"))
        fail_check(op, status[1].integer, status[2].integer);
    }
  }

  void run_composite(const Op& op, Tensors operands) {
    Function body;
    NamedTensors arguments;
    Builder builder(body);
    builder.location = op.location;
    Values parameters;
    for (const Tensor* operand : operands) {
      const std::string name = std::to_string(parameters.size());
      parameters.push_back(input(builder, name, operand->type));
      arguments[name] = *operand;
    }
    const Values results = op.def->body(op, parameters);
    Interpreter inner(arguments, state_, meeting_, rank_);
    inner.run(body.body);
    for (size_t i = 0; i < results.size(); ++i) values_[op.result(i)] = inner.values_.at(results[i]);
  }

  const NamedTensors& inputs_;
  const NamedTensors& state_;
  Meeting& meeting_;
  int64_t rank_;
  ValueMap<Tensor> values_;
};

}  // namespace

NamedTensors interpret(const Function& function, const NamedTensors& inputs, NamedTensors& state) {
  Meeting alone(1);
  Interpreter interpreter(inputs, state, alone, 0);
  interpreter.run(function.body);
  for (auto& [name, tensor] : interpreter.writes) state[name] = std::move(tensor);
  return std::move(interpreter.outputs);
}

std::vector<NamedTensors> interpret(const Function& function, const std::vector<NamedTensors>& inputs,
                                    std::vector<NamedTensors>& state) {
  Meeting meeting(inputs.size());
  std::vector<Interpreter> replicas;
  replicas.reserve(inputs.size());
  std::vector<std::future<void>> runs;
  for (int64_t rank = 0; rank < std::ssize(inputs); ++rank) {
    Interpreter& replica = replicas.emplace_back(inputs[rank], state.at(rank), meeting, rank);
    runs.push_back(std::async(std::launch::async, [&] {
      try {
        replica.run(function.body);
      } catch (...) {
        meeting.leave();
        throw;
      }
    }));
  }
  for (std::future<void>& run : runs) run.get();
  std::vector<NamedTensors> outputs;
  for (size_t rank = 0; rank < replicas.size(); ++rank) {
    for (auto& [name, tensor] : replicas[rank].writes) state[rank][name] = std::move(tensor);
    outputs.push_back(std::move(replicas[rank].outputs));
  }
  return outputs;
}

}  // namespace gradplan::ir
