// Logic, shifts and bit fields.

#include <algorithm>
#include <bit>

#include "simulator/instructions/lanewise.h"

namespace gradplan::simulator {
namespace {

/// Shifts that move every bit out when the amount is 64 or more.
Bits shift_left(Bits value, Bits amount) { return amount >= 64 ? 0 : value << amount; }
Bits shift_right(ScalarType type, Bits value, Bits amount) {
  if (type.is_signed()) return static_cast<Bits>(type.sign_extend(value) >> std::min<Bits>(amount, 63));
  return amount >= 64 ? 0 : type.zero_extend(value) >> amount;
}

/// Reduces a bit count as `.wrap` or `.clamp` asks.
Bits limit_amount(Form form, Bits amount) {
  return form.saturate ? std::min<Bits>(kB32.zero_extend(amount), 32) : amount & 31;
}

void take_amount_limit(Decoding& d) { d.form().saturate = d.take_required({"wrap", "clamp"}) == 1; }

Bits concatenate(Bits high, Bits low) { return high << 32 | kB32.zero_extend(low); }

void decode_and(Decoding& d) {
  d.instruction.spread = Spread::bitwise_and;
  compute_integer(d, [](Form, Bits a, Bits b) { return a & b; });
}

void decode_or(Decoding& d) {
  d.instruction.spread = Spread::bitwise_or;
  compute_integer(d, [](Form, Bits a, Bits b) { return a | b; });
}

void decode_xor(Decoding& d) {
  d.instruction.spread = Spread::piecewise;
  compute_integer(d, [](Form, Bits a, Bits b) { return a ^ b; });
}

void decode_not(Decoding& d) {
  d.instruction.spread = Spread::piecewise;
  compute_integer(d, [](Form, Bits a) { return ~a; });
}

void decode_cnot(Decoding& d) {
  compute_integer(d, [](Form f, Bits a) { return f.type.zero_extend(a) == 0; });
}

void decode_lop3(Decoding& d) {
  compute_integer(d, [](Form, Bits a, Bits b, Bits c, Bits table) {
    Bits result = 0;
    for (unsigned row = 0; row < 8; ++row) {
      if ((table >> row & 1) == 0) continue;
      result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
    }
    return result;
  });
}

void decode_shl(Decoding& d) {
  d.moves_bits_of(1);
  compute_integer(d, [](Form, Bits a, Bits b) { return shift_left(a, kB32.zero_extend(b)); });
}

void decode_shr(Decoding& d) {
  d.moves_bits_of(1);
  compute_integer(d, [](Form f, Bits a, Bits b) { return shift_right(f.type, a, kB32.zero_extend(b)); });
}

void decode_shf(Decoding& d) {
  d.moves_bits_of(2);
  take_amount_limit(d);
  if (d.take_required({"l", "r"}) == 0) {
    compute_integer(
        d, [](Form f, Bits a, Bits b, Bits c) { return concatenate(b, a) << limit_amount(f, c) >> 32; });
  } else {
    compute_integer(d,
                    [](Form f, Bits a, Bits b, Bits c) { return concatenate(b, a) >> limit_amount(f, c); });
  }
}

void decode_bfe(Decoding& d) {
  d.moves_bits_of(1);
  compute_integer(d, [](Form f, Bits a, Bits position, Bits length) -> Bits {
    length &= 0xff;
    if (length == 0) return 0;
    const ScalarType field{f.type.kind, static_cast<uint8_t>(std::min<Bits>(length, 64))};
    return field.extend(shift_right(f.type, a, position & 0xff));
  });
}

void decode_bfi(Decoding& d) {
  d.moves_bits_of(2);
  compute_integer(d, [](Form, Bits field, Bits base, Bits position, Bits length) {
    const Bits mask = shift_left(low_bits(length & 0xff), position & 0xff);
    return (base & ~mask) | (shift_left(field, position & 0xff) & mask);
  });
}

void decode_bmsk(Decoding& d) {
  take_amount_limit(d);
  compute_integer(d,
                  [](Form f, Bits a, Bits b) { return low_bits(limit_amount(f, b)) << limit_amount(f, a); });
}

void decode_szext(Decoding& d) {
  take_amount_limit(d);
  compute_integer(d, [](Form f, Bits a, Bits b) {
    const auto width = static_cast<uint8_t>(limit_amount(f, b));
    return width == 0 ? 0 : ScalarType{f.type.kind, width}.extend(a);
  });
}

void decode_prmt(Decoding& d) {
  d.moves_bits_of(2);
  compute_integer(d, [](Form, Bits a, Bits b, Bits selectors) {
    Bits result = 0;
    for (unsigned i = 0; i < 4; ++i, selectors >>= 4) {
      Bits byte = concatenate(b, a) >> 8 * (selectors & 7) & 0xff;
      if ((selectors & 8) != 0) byte = byte >= 0x80 ? 0xff : 0;
      result |= byte << 8 * i;
    }
    return result;
  });
}

void decode_popc(Decoding& d) {
  compute_integer(d, [](Form f, Bits a) { return std::popcount(f.type.zero_extend(a)); });
}

void decode_clz(Decoding& d) {
  compute_integer(d, [](Form f, Bits a) { return f.type.bits - std::bit_width(f.type.zero_extend(a)); });
}

void decode_bfind(Decoding& d) {
  d.form().option = d.take("shiftamt") ? 1 : 0;
  compute_integer(d, [](Form f, Bits a) -> Bits {
    const Bits width = std::bit_width(f.type.zero_extend(f.type.less(a, 0) ? ~a : a));
    return f.option != 0 && width != 0 ? f.type.bits - width : width - 1;
  });
}

void decode_brev(Decoding& d) {
  compute_integer(d, [](Form f, Bits a) {
    Bits result = 0;
    for (unsigned i = 0; i < f.type.bits; ++i) result = result << 1 | (a >> i & 1);
    return result;
  });
}

}  // namespace

DecoderTable bit_decoders() {
  return {{"and", decode_and},     {"or", decode_or},     {"xor", decode_xor},   {"not", decode_not},
          {"cnot", decode_cnot},   {"lop3", decode_lop3}, {"shl", decode_shl},   {"shr", decode_shr},
          {"shf", decode_shf},     {"bfe", decode_bfe},   {"bfi", decode_bfi},   {"bmsk", decode_bmsk},
          {"szext", decode_szext}, {"prmt", decode_prmt}, {"popc", decode_popc}, {"clz", decode_clz},
          {"bfind", decode_bfind}, {"brev", decode_brev}};
}

}  // namespace gradplan::simulator
