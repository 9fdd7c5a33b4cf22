// cvt, which rounds in the host's current mode.

#include <algorithm>
#include <cmath>

#include "simulator/instructions/float_bits.h"
#include "simulator/instructions/half_float.h"
#include "simulator/instructions/lanewise.h"

namespace gradplan::simulator {
namespace {

// Flags in the form's option.
constexpr uint32_t kToInteger = 1;
constexpr uint32_t kRelu = 2;

Exact read_source(Form form, Bits bits) {
  const ScalarType type = form.source_type;
  if (type == kF32) return read_float<float>(form, bits);
  if (type == kF64) return std::bit_cast<double>(bits);
  if (type.is_float()) return decode_half(type, bits);
  return type.is_signed() ? static_cast<Exact>(type.sign_extend(bits))
                          : static_cast<Exact>(type.zero_extend(bits));
}

Bits clamp_to_integer(Form form, Exact value) {
  const ScalarType type = form.type;
  if (std::isnan(value)) {
    return form.source_type == kF64 || type.bits == 64 ? type.extend(Bits{1} << (type.bits - 1)) : 0;
  }
  const Bits highest = low_bits(type.bits - (type.is_signed() ? 1U : 0U));
  if (value >= static_cast<Exact>(highest)) return highest;
  if (value >= 0) return static_cast<Bits>(value);
  if (!type.is_signed()) return 0;
  return static_cast<Bits>(static_cast<int64_t>(std::max(value, -static_cast<Exact>(highest) - 1)));
}

Bits convert(Form form, Bits source) {
  Exact value = read_source(form, source);
  if ((form.option & kToInteger) != 0) value = std::rint(value);
  if ((form.option & kRelu) != 0 && value < 0) value = 0;
  if (!form.type.is_float()) return clamp_to_integer(form, value);
  if (form.type == kF32) return write_float(form, static_cast<float>(value));
  if (form.type == kF64) return write_float(form, static_cast<double>(value));
  return encode_half(form.type, form.rounding, form.saturate ? saturate_float(value) : value);
}

void decode_to_tf32(Decoding& d) {
  const bool ties_to_even = d.take_required({"rna", "rn"}) == 1;
  d.take_required({"f32"});
  d.form().type = kF32;
  if (ties_to_even) {
    compute(d, [](Form, Bits a) { return round_to_even_tf32(static_cast<uint32_t>(a)); });
    return;
  }
  compute(d, [](Form, Bits a) { return round_to_tf32(static_cast<uint32_t>(a)); });
}

void decode_cvt(Decoding& d) {
  if (d.take("tf32")) {
    decode_to_tf32(d);
    return;
  }
  Form& form = d.form();
  const std::optional<ScalarType> pair = take_half_pair(d);
  form.type = pair ? *pair : d.take_type();
  form.source_type = d.take_type();
  form.flush = d.take("ftz");
  form.saturate = d.take("sat");
  if (d.take("relu")) form.option |= kRelu;
  if (const std::optional<uint32_t> rounding = d.take_any({"rni", "rzi", "rmi", "rpi"})) {
    form.rounding = static_cast<Rounding>(*rounding);
    form.option |= kToInteger;
  } else if (form.type.is_float()) {
    d.take_rounding();
  } else if (form.source_type.is_float()) {
    d.reject("needs an integer rounding such as .rzi");
  }

  d.add_result(d.take_operand());
  d.add_source(d.take_operand(), form.source_type);
  if (pair) {
    d.instruction.spread = Spread::pair;
    d.add_source(d.take_operand(), form.source_type);
    d.instruction.handler =
        lanewise([](Form f, Bits a, Bits b) { return convert(f, a) << 16 | convert(f, b); });
  } else if (form.type.is_float() || form.source_type.is_float() || form.saturate) {
    d.instruction.handler = lanewise([](Form f, Bits a) { return convert(f, a); });
  } else {
    d.moves_bits_of(1);
    d.instruction.handler = lanewise([](Form f, Bits a) { return f.type.extend(f.source_type.extend(a)); });
  }
}

}  // namespace

DecoderTable conversion_decoders() { return {{"cvt", decode_cvt}}; }

}  // namespace gradplan::simulator
