#include "tests/unit/codegen/random_program.h"

#include <ranges>
#include <utility>

#include "ir/axes.h"
#include "ir/conditions.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "tests/unit/codegen/differential.h"
#include "tests/unit/codegen/value_generator.h"

namespace gradplan::test {
namespace {

using namespace ir;

class ProgramGenerator {
 public:
  ProgramGenerator(Module& module, Builder& builder, uint64_t seed, Scale scale)
      : module_(module), draw_(module, builder, seed, scale) {}

  void build() {
    Value root = draw_.make(draw_.any_type(), draw_.between(1, 5));
    emit(root);
    for (int64_t order = draw_.one_of({0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3}); order > 0 && is_float(root.dtype());
         --order)
      root = add_gradients(root);
    for (int64_t more = draw_.between(0, 2); more > 0; --more)
      emit(draw_.make(any_value().type(), draw_.between(0, 2)));
    if (draw_.chance(0.6)) add_writes();
    for (int64_t checks = draw_.one_of({0, 0, 0, 1, 1, 2}); checks > 0; --checks) add_check(checks);
    if (draw_.chance(0.5)) emit(any_value());
  }

  /// Puts pauses on earlier values among the ops that build() has made.
  void add_pauses(Builder& builder) {
    Block& body = module_.functions[0]->body;
    Block old = std::exchange(body, {});
    const double chance = static_cast<double>(draw_.between(1, 4)) / static_cast<double>(old.size());
    Values values;
    int64_t pauses = 0;
    for (auto& op : old) {
      std::ranges::copy(op->all_results(), std::back_inserter(values));
      body.push_back(std::move(op));
      if (draw_.chance(&op == &old.back() ? 0.5 : chance))
        pause(builder, fmt::format("p{}", ++pauses),
              draw_.chance(0.3) ? values.back() : draw_.one_of(values));
    }
    for (const Value value : values) {
      if (value.is(kInput) || value.is(kRead)) set_arrival(value, pauses);
    }
    for (const auto& op : std::views::reverse(body)) {
      if (op->is(kPause)) --pauses;
      for_each_use(*op, [&](Value use) {
        if (use.is(kInput) || use.is(kRead)) set_arrival(use, pauses);
      });
    }
  }

  void build_convolutions() {
    Value root = draw_.make_convolutions();
    emit(root);
    for (int64_t order = draw_.between(1, 2); order > 0; --order) root = add_gradients(root);
  }

  /// What follows a contraction shares its tiles.
  void build_around_contraction() {
    const Value product = draw_.make_large_contraction();
    if (draw_.chance(0.5)) emit(product);
    Value y = softplus(product) + draw_.make(product.type(), 0);
    if (draw_.chance(0.3)) y = transpose(y, draw_.permutation(y.rank()));
    if (y.rank() > 0 && draw_.chance(0.5)) emit(reduce_sum(y, {draw_.between(0, y.rank() - 1)}));
    if (draw_.chance(0.7)) {
      emit(y);
    } else {
      const Value state = draw_.new_state(y.type());
      write(state->name, state + y);
    }
  }

 private:
  Value any_value() { return draw_.one_of(draw_.values()); }
  void emit(Value value) { output(fmt::format("y{}", outputs_++), value); }

  /// Gives a function of one of the gradients, to differentiate again.
  Value add_gradients(Value root) {
    Values inputs;
    for (const Value value : draw_.values()) {
      const bool is_leaf = value.is(kInput) || value.is(kRead);
      if (is_float(value.dtype()) && draw_.chance(is_leaf ? 0.6 : 0.05)) inputs.push_back(value);
    }
    if (inputs.empty()) return root;
    const Value cotangent = draw_.chance(0.2) ? full_like(root, 1) : draw_.make(root.type(), 0);
    const Values gradients = grad({root}, inputs, {cotangent});
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].is(kRead) && written_.insert(inputs[i]->name).second) {
        write(inputs[i]->name, draw_.keep(inputs[i] - gradients[i] * 0.5));
      } else {
        emit(draw_.keep(gradients[i]));
      }
    }
    // Scaled, as the sine of a large gradient is ill-conditioned.
    return sin(draw_.one_of(gradients) * 0.03125);
  }

  /// Sharing brings in other state, new values, and views of the state itself.
  void add_writes() {
    if (draw_.chance(0.4)) {
      const TensorType type = any_value().type();
      draw_.keep(draw_.new_state(type));
      draw_.keep(draw_.new_state(type));
    }
    if (draw_.chance(0.3)) module_.state.push_back({"unread", any_value().type()});
    for (const StateVariable& variable : std::vector(module_.state)) {
      if (draw_.chance(0.8) && written_.insert(variable.name).second)
        write(variable.name, draw_.make(variable.type, draw_.between(0, 2)));
    }
  }

  void add_check(int64_t number) {
    const TensorType type{draw_.one_of({DType::i64, DType::i32, DType::u8}), any_value().shape()};
    const Value integers = draw_.make_exact(type, draw_.one_of({0, 0, 0, 1}));
    const int64_t limit = draw_.one_of({7, 8, 100});
    const auto run_check = [&] {
      if (draw_.chance(0.5)) {
        check(integers, limit, draw_.chance(0.4) ? Ints{7} : Ints{}, fmt::format("index{}", number));
      } else {
        const Value shown = convert(integers, draw_.one_of({DType::i64, DType::i32, DType::f32, DType::f64}));
        require(lt(integers, static_cast<double>(limit)), fmt::format("value{} {{}} is out of range", number),
                shown - 50.0);
      }
      return Values{integers};
    };
    if (draw_.chance(0.2)) {
      cond(draw_.make_exact({DType::boolean, {}}, 0), run_check, [&] { return Values{integers}; });
    } else {
      run_check();
    }
  }

  Module& module_;
  ValueGenerator draw_;
  std::set<std::string> written_;
  int64_t outputs_ = 0;
};

}  // namespace

std::string random_program(uint64_t seed, Family family) {
  return program_text([&](Module& module, Builder& builder) {
    const Scale scale = family == Family::huge                ? Scale::huge
                        : family == Family::large_contraction ? Scale::large
                                                              : Scale::small;
    ProgramGenerator generator(module, builder, seed, scale);
    if (family == Family::convolutions || (family == Family::pauses && seed % 8 == 7)) {
      generator.build_convolutions();
    } else if (family == Family::large_contraction) {
      generator.build_around_contraction();
    } else {
      generator.build();
    }
    if (family == Family::pauses) generator.add_pauses(builder);
  });
}

}  // namespace gradplan::test
