// The rules for the ops of ir/regions.h.

#include <algorithm>
#include <iterator>

#include "ir/regions.h"
#include "tests/unit/codegen/value_generator.h"

namespace gradplan::test {

using namespace ir;

namespace {

bool is_boundary(const Op& op) { return op.is(kInput) || op.is(kRead); }

/// Moves the inputs and reads that were made in a new op's regions to the top of the function.
Values with_sources_outside(Values results) {
  Op& op = results.front().op();
  for (Block& region : op.regions) {
    const auto sources =
        std::ranges::stable_partition(region, [](const auto& inner) { return !is_boundary(*inner); });
    Block& body = op.function->body;
    body.insert(body.begin(), std::make_move_iterator(sources.begin()),
                std::make_move_iterator(sources.end()));
    region.erase(sources.begin(), sources.end());
  }
  return results;
}

}  // namespace

Values ValueGenerator::in_region(const Values& arguments, const std::function<Values()>& body) {
  const auto outside = std::ssize(values_);
  for (const Value argument : arguments) keep(argument);
  Values results = body();
  values_.erase(
      std::remove_if(values_.begin() + outside, values_.end(), [](Value x) { return !is_boundary(x.op()); }),
      values_.end());
  return results;
}

Value ValueGenerator::scan(const TensorType& type, int64_t depth) {
  const bool gives_stack = type.rank() > 0 && type.shape[0] <= 9 && chance(0.6);
  const int64_t trips = gives_stack ? type.shape[0] : one_of({1, 2, 3, 5});
  TensorType row = type;
  if (gives_stack) row.shape.erase(row.shape.begin());
  Values carried;
  for (int64_t count = between(gives_stack ? 0 : 1, 2); count > 0; --count)
    carried.push_back(
        make({carried.empty() || chance(0.7) ? type.dtype : any_dtype(), row.shape}, depth - 1));
  Values rows;
  for (int64_t count = between(0, 2); count > 0; --count) {
    TensorType stack{chance(0.7) ? type.dtype : any_dtype(), row.shape};
    stack.shape.insert(stack.shape.begin(), trips);
    if (fits(stack.shape)) rows.push_back(make(stack, depth - 1));
  }
  const auto body = [&](const Values& arguments) {
    return in_region(arguments, [&] {
      // Most results use an argument. Squashing keeps floats from growing with every trip.
      const auto result = [&](const TensorType& wanted) {
        Value x = make(wanted, depth - between(0, 1));
        for (const Value argument : arguments) {
          if (argument.type() == wanted && wanted.dtype != DType::boolean && chance(0.6)) x = x + argument;
        }
        return is_float(wanted.dtype) && chance(0.7) ? keep(tanh(x)) : x;
      };
      Values results;
      for (const Value each : carried) results.push_back(result(each.type()));
      if (gives_stack) results.push_back(result(row));
      return results;
    });
  };
  const Values results = with_sources_outside(ir::scan(builder_, trips, carried, rows, body, chance(0.4)));
  for (const Value result : results) keep(result);
  return gives_stack ? results.back() : results.front();
}

Value ValueGenerator::cond(const TensorType& type, int64_t depth) {
  const Value condition = make({DType::boolean, {}}, depth - 1);
  const auto branch = [&] { return in_region({}, [&] { return Values{make(type, depth)}; }); };
  return with_sources_outside(ir::cond(condition, branch, branch))[0];
}

Value ValueGenerator::steered_gradient(const TensorType& type, int64_t depth) {
  if (!is_float(type.dtype)) return {};
  switch (between(0, 3)) {
    case 0: return variable(make(type, depth));
    case 1: {
      const Value value = make(type, depth);
      return with_gradient_of(value, make(type, depth - 1));
    }
    case 2: {
      const auto body = [&] { return in_region({}, [&] { return Values{make(type, depth)}; }); };
      return with_sources_outside(checkpoint(builder_, body))[0];
    }
    default: {
      const Value x = make(type, depth);
      return custom_vjp({tanh(x)}, {x},
                        [&](const Values& in) { return Values{sin(in[1]) * (in[0] + x)}; })[0];
    }
  }
}

}  // namespace gradplan::test
