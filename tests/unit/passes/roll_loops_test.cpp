// Loops as Python leaves them: rolling one changes no value and no gradient.

#include "passes/loops/roll_loops.h"
#include "codegen/cpu/machine.h"

#include "ir/axes.h"
#include "ir/grad.h"
#include "ir/indexing.h"
#include "ir/regions.h"
#include "passes/autodiff/differentiate.h"
#include "passes/pipeline.h"
#include "tests/unit/ir/tensors.h"

namespace gradplan::ir {
namespace {

constexpr int64_t kTrips = 23;

struct Loop {
  const char* name;
  int64_t scans;
  /// Gives any float value of `x`, an f64[4,kTrips,3], and `w`, an f64[3,3].
  Value (*build)(Value x, Value w);
};

Value column(Value x, int64_t t) { return reshape(slice_axis(x, 1, t, t + 1), {4, 3}); }
Value cell(Value h, Value x, Value w) { return tanh(dot(h, w, "bi,oi->bo") + x); }
Value total(Value x) { return reduce_sum(x, axis_range(0, x.rank())); }
Value slope(Value y, Value x) { return grad({y}, {x}, {full_like(y, 1)})[0]; }

Value stack(Values parts) {
  for (Value& part : parts) part = reshape(part, {4, 1, 3});
  return concat(parts, 1);
}

Values recur(Value x, Value w, const std::function<int64_t(int64_t)>& position) {
  Values states{column(x, 0)};
  for (int64_t t = 0; t < kTrips; ++t) states.push_back(cell(states.back(), column(x, position(t)), w));
  return states;
}

const std::vector<Loop> kLoops{
    {"last_state", 1, [](Value x, Value w) { return recur(x, w, std::identity()).back(); }},
    {"every_state", 1, [](Value x, Value w) { return stack(recur(x, w, std::identity())); }},
    {"one_state_in_the_middle", 1, [](Value x, Value w) { return recur(x, w, std::identity())[7]; }},
    {"backwards", 1,
     [](Value x, Value w) { return stack(recur(x, w, [](int64_t t) { return kTrips - 1 - t; })); }},
    {"one_loop_over_another's_states", 2,
     [](Value x, Value w) {
       const Values states = recur(x, w, std::identity());
       Value h = states[0];
       for (const Value state : states) h = sin(h) * state;
       return h;
     }},
    {"slices_made_beforehand", 1,
     [](Value x, Value w) {
       Values columns;
       for (int64_t t = 0; t < kTrips; ++t) columns.push_back(column(x, t));
       Value h = columns[3];
       for (const Value each : columns) h = cell(h, each, w);
       return h;
     }},
    {"a_slice_of_what_is_carried", 1,
     [](Value x, Value) {
       for (int64_t t = 0; t < kTrips; ++t) x = sin(x + broadcast(column(x, t), x.shape(), {0, 2}));
       return x;
     }},
    {"constants_that_change", 1,
     [](Value x, Value) {
       Value sum = x;
       for (int64_t t = 0; t < kTrips; ++t) sum = sum + sin(x * (1.0 / static_cast<double>(t + 2)));
       return sum;
     }},
    {"a_temporary_of_the_last_trip", 1,
     [](Value x, Value) {
       Value temporary;
       for (int64_t t = 0; t < kTrips; ++t) x = cos(temporary = x * 0.9);
       return temporary;
     }},
    {"nested", 2,
     [](Value, Value x) {
       for (int64_t outer = 0; outer < kTrips; ++outer) {
         x = tanh(x);
         for (int64_t inner = 0; inner < kTrips; ++inner) x = x + sin(x) * 0.1;
       }
       return x;
     }},
    {"fresh_noise_in_each_trip", 1,
     [](Value x, Value) {
       const Value seed = constant(x.builder(), {DType::i64, {}}, 5.0);
       for (int64_t t = 0; t < kTrips; ++t)
         x = sin(x + convert(random(seed, seed, t, x.shape()), DType::f64));
       return x;
     }},
    {"a_seed_for_each_trip", 1,
     [](Value x, Value) {
       Values seeds;
       for (int64_t t = 0; t < kTrips; ++t)
         seeds.push_back(constant(x.builder(), {DType::i64, {}}, static_cast<double>(t * t)));
       for (const Value seed : seeds) x = sin(x + convert(random(seed, seeds[0], 0, x.shape()), DType::f64));
       return x;
     }},
    {"a_cut_at_a_state_in_the_middle", 0,
     [](Value x, Value w) {
       const Values states = recur(x, w, std::identity());
       return grad_with_cuts({states.back()}, {w}, {full_like(states.back(), 1)}, {states[kTrips / 2]})[0];
     }},
    {"a_gradient_within_each_trip", 1,
     [](Value x, Value w) {
       Value h = column(x, 0);
       for (int64_t t = 0; t < kTrips; ++t) {
         h = variable(h);
         h = h - slope(cell(h, h, w), h) * 0.1;
       }
       return h;
     }},
    {"a_gradient_by_a_weight_in_each_trip", 1,
     [](Value x, Value w) {
       const Value h = column(x, 0);
       Value sum = w;
       for (int64_t t = 0; t < kTrips; ++t)
         sum = sum + slope(cell(h * (0.1 * static_cast<double>(t)), h, w), w);
       return sum;
     }},
    {"a_gradient_through_all_earlier_trips", 0,
     [](Value x, Value w) {
       Value h = column(x, 0);
       Value sum = w;
       for (int64_t t = 0; t < kTrips; ++t) sum = sum + slope(h = cell(h, h, w), w);
       return sum;
     }},
    {"a_gradient_by_a_state_in_the_middle", 0,
     [](Value x, Value w) {
       const Values states = recur(x, w, std::identity());
       return slope(states.back(), states[kTrips / 2]);
     }},
    {"a_gradient_by_one_of_the_slices", 0,
     [](Value x, Value w) {
       Values columns;
       for (int64_t t = 0; t < kTrips; ++t) columns.push_back(column(x, t));
       Value h = columns[0];
       for (const Value each : columns) h = cell(h, each, w);
       return slope(h, columns[kTrips / 2]);
     }},
    {"two_trips_back", 1,
     [](Value x, Value) {
       Values terms{x, cos(x)};
       for (int64_t t = 0; t < kTrips; ++t) terms.push_back(sin(terms[t] - terms[t + 1]));
       return terms.back();
     }},
    {"a_checkpoint_in_each_trip", 1, [](Value x, Value w) {
       Value h = column(x, 0);
       for (int64_t t = 0; t < kTrips; ++t)
         h = checkpoint(x.builder(), [&] { return Values{cell(h, column(x, t), w)}; })[0];
       return h;
     }}};

Module with_two_derivatives(const Loop& loop) {
  Module module;
  Builder builder(module.add_function("f"));
  const Values inputs{input(builder, "x", {DType::f64, {4, kTrips, 3}}),
                      input(builder, "w", {DType::f64, {3, 3}})};
  Value y = loop.build(inputs[0], inputs[1]);
  for (int order = 0; order < 3; ++order) {
    output(std::to_string(order), y);
    const Values slopes = grad({sin(y)}, inputs, {full_like(y, 1)});
    y = slopes[0] + broadcast(total(slopes[1]), slopes[0].shape(), {});
  }
  return module;
}

int64_t count_scans(const Module& module) {
  return std::ranges::count_if(all_ops(module.functions[0]->body),
                               [](const Op* op) { return op->is(kScan); });
}

TEST(RollLoops, RollsWhatItSafelyCan) {
  for (const Loop& loop : kLoops) {
    Module module = with_two_derivatives(loop);
    passes::roll_loops(*module.functions[0]);
    EXPECT_EQ(count_scans(module), loop.scans) << loop.name;
    if (loop.scans > 0) {
      EXPECT_LT(module.functions[0]->body.size(), 90U) << loop.name;
    }
  }
}

TEST(RollLoops, KeepsValuesAndGradients) {
  for (const Loop& loop : kLoops) {
    SCOPED_TRACE(loop.name);
    Module unrolled = with_two_derivatives(loop);
    std::mt19937_64 random(1);
    const NamedTensors inputs = random_inputs(*unrolled.functions[0], random, -0.5, 0.5);
    passes::differentiate(unrolled);
    const NamedTensors expected = run(unrolled, inputs);
    for (const bool nests : {false, true}) {
      Module rolled = with_two_derivatives(loop);
      passes::Settings settings(codegen::cpu::kTraits);
      settings.memory.nests_scans = nests;
      passes::run_pipeline(rolled, settings);
      expect_near(run(rolled, inputs), expected, 1e-8);
    }
  }
}

}  // namespace
}  // namespace gradplan::ir
