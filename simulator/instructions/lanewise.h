#pragma once

#include <type_traits>
#include <utility>

#include "simulator/instructions/decoder.h"
#include "simulator/interpreter/warp.h"

/// Makes handlers from functions of one thread's values.
namespace gradplan::simulator {

/// How many sources `Function` takes after its Form.
template <class Function, class... Sources>
constexpr int arity() {
  if constexpr (std::is_invocable_v<Function, Form, Sources...>) {
    return sizeof...(Sources);
  } else {
    return arity<Function, Bits, Sources...>();
  }
}

template <class Function, int... kSource>
void run_lanewise(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  const Form form = instruction.form;
  for_each_lane(lanes, [&](int lane) {
    registers.set(instruction.results[0], lane,
                  static_cast<Bits>(Function{}(form, registers.get(instruction.sources[kSource], lane)...)));
  });
}

/// The handler that computes one result with a lambda `(Form, Bits...)` that captures nothing.
template <class Function>
Handler lanewise(Function /*unused*/) {
  return []<int... kSource>(std::integer_sequence<int, kSource...>) {
    return &run_lanewise<Function, kSource...>;
  }(std::make_integer_sequence<int, arity<Function>()>{});
}

/// Finishes `opcode d, a, b, ...` once the form has its type.
template <class Function>
void compute(Decoding& decoding, Function function) {
  decoding.instruction.handler = lanewise(function);
  decoding.add_operands(arity<Function>());
}

/// Takes the type of an instruction that has no floating-point form.
inline ScalarType take_integer_type(Decoding& decoding) {
  if (decoding.has_float_type()) decoding.reject("needs an integer type");
  return decoding.form().type = decoding.take_type();
}

/// Decodes all of `opcode.type d, a, b, ...` on integers.
template <class Function>
void compute_integer(Decoding& decoding, Function function) {
  take_integer_type(decoding);
  compute(decoding, function);
}

}  // namespace gradplan::simulator
