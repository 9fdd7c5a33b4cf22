// Floating-point arithmetic. The warp sets the host's rounding mode. `.approx` forms are as exact as the
// host's.

#include <cmath>
#include <limits>

#include "simulator/instructions/float_bits.h"
#include "simulator/instructions/half_float.h"
#include "simulator/instructions/lanewise.h"

namespace gradplan::simulator {
namespace {

/// Turns a function of floats into one of registers.
template <class T, class Function>
struct OnFloats {
  template <class... Sources>
    requires std::is_invocable_v<Function, decltype(static_cast<T>(Sources{}))...>
  Bits operator()(Form form, Sources... sources) const {
    return write_float<T>(form, Function{}(read_float<T>(form, sources)...));
  }
};

// Flags in the form's option, for 16-bit floats.
constexpr uint32_t kPair = 1;
constexpr uint32_t kRelu = 2;

/// As OnFloats, for one 16-bit float or a pair. The function sees `long double`s.
template <class Function>
struct OnHalves {
  template <class... Sources>
    requires std::is_invocable_v<Function, decltype(static_cast<Exact>(Sources{}))...>
  Bits operator()(Form form, Sources... sources) const {
    const auto half = [&](int shift) {
      Exact value = Function{}(decode_half(form.type, sources >> shift)...);
      if ((form.option & kRelu) != 0 && value < 0) value = 0;
      return encode_half(form.type, Rounding::nearest, form.saturate ? saturate_float(value) : value)
             << shift;
    };
    return half(0) | ((form.option & kPair) != 0 ? half(16) : 0);
  }
};

/// Returns false if the type is wider.
bool take_half_type(Decoding& d) {
  Form& form = d.form();
  if (const std::optional<ScalarType> pair = take_half_pair(d)) {
    form.type = *pair;
    form.option = kPair;
  } else if (const std::optional<uint32_t> single = d.take_any({"f16", "bf16"})) {
    form.type = {*single == 0 ? ScalarType::Kind::ieee_float : ScalarType::Kind::brain_float, 16};
  } else {
    return false;
  }
  if (form.rounding != Rounding::nearest) d.reject("16-bit floats round only to the nearest");
  if (d.take("relu")) form.option |= kRelu;
  d.instruction.spread = Spread::piecewise;
  return true;
}

ScalarType take_float_type(Decoding& d) {
  return d.form().type = d.take_required({"f32", "f64"}) == 0 ? kF32 : kF64;
}

template <class Function>
void compute_float(Decoding& d, Function /*unused*/) {
  if (take_half_type(d)) {
    compute(d, OnHalves<Function>{});
    return;
  }
  d.form().flush = d.take("ftz");
  if (take_float_type(d) == kF32) {
    compute(d, OnFloats<float, Function>{});
  } else {
    compute(d, OnFloats<double, Function>{});
  }
}

template <class Function>
void compute_rounded(Decoding& d, Function function) {
  d.take_rounding();
  d.form().saturate = d.take("sat");
  compute_float(d, function);
}

template <class Function>
void compute_rounded_or_approximate(Decoding& d, Function function) {
  if (!d.take_rounding()) d.take_required({"approx", "full"});
  compute_float(d, function);
}

template <class Function>
void compute_approximate(Decoding& d, Function function) {
  d.take_required({"approx"});
  compute_float(d, function);
}

template <bool kMaximum, bool kKeepNan>
struct Extreme {
  template <class T>
  T operator()(T a, T b) const {
    if (std::isnan(a)) return kKeepNan ? a : b;
    if (std::isnan(b)) return kKeepNan ? b : a;
    const bool less = a < b || (a == b && std::signbit(a));
    return less == kMaximum ? b : a;
  }
};

template <bool kMaximum>
void decode_extreme(Decoding& d) {
  if (d.take("NaN")) {
    compute_float(d, Extreme<kMaximum, true>{});
  } else {
    compute_float(d, Extreme<kMaximum, false>{});
  }
}

template <class T>
T fused_multiply_add(T a, T b, T c) {
  return std::fma(a, b, c);
}

/// For 16-bit floats, whose product is exact. An addend too small to change it must still break a tie when
/// the sum is rounded to 16 bits.
Exact fused_multiply_add(Exact a, Exact b, Exact c) {
  const Exact sum = a * b + c;
  const bool lost_addend = c != 0 && sum == a * b && std::isfinite(sum);
  return lost_addend ? std::nextafter(sum, c * std::numeric_limits<Exact>::infinity()) : sum;
}

void decode_fma(Decoding& d) {
  compute_rounded(d, [](auto a, auto b, auto c) { return fused_multiply_add(a, b, c); });
}

void decode_copysign(Decoding& d) {
  take_float_type(d);
  compute(d, [](Form f, Bits sign, Bits magnitude) {
    const Bits mask = low_bits(f.type.bits - 1U);
    return (sign & ~mask) | (magnitude & mask);
  });
}

// A test is the set of classes that it accepts.
constexpr uint32_t kNormal = 1;
constexpr uint32_t kSubnormal = 2;
constexpr uint32_t kInfinite = 4;
constexpr uint32_t kNan = 8;

void decode_testp(Decoding& d) {
  constexpr std::array<uint32_t, 6> kAccepted{
      kNormal | kSubnormal, kInfinite, kNormal | kSubnormal | kInfinite, kNan, kNormal, kSubnormal};
  d.form().option =
      kAccepted[d.take_required({"finite", "infinite", "number", "notanumber", "normal", "subnormal"})];
  take_float_type(d);
  compute(d, [](Form f, Bits a) {
    switch (f.type == kF32 ? std::fpclassify(read_float<float>(f, a))
                           : std::fpclassify(read_float<double>(f, a))) {
      case FP_NAN: return (f.option & kNan) != 0;
      case FP_INFINITE: return (f.option & kInfinite) != 0;
      case FP_SUBNORMAL: return (f.option & kSubnormal) != 0;
      default: return (f.option & kNormal) != 0;  // PTX counts zero as normal.
    }
  });
}

}  // namespace

DecoderTable float_decoders() {
  return {
      {"add", [](Decoding& d) { compute_rounded(d, [](auto a, auto b) { return a + b; }); }},
      {"sub", [](Decoding& d) { compute_rounded(d, [](auto a, auto b) { return a - b; }); }},
      {"mul", [](Decoding& d) { compute_rounded(d, [](auto a, auto b) { return a * b; }); }},
      {"fma", decode_fma},
      {"mad", decode_fma},
      {"div", [](Decoding& d) { compute_rounded_or_approximate(d, [](auto a, auto b) { return a / b; }); }},
      {"rcp", [](Decoding& d) { compute_rounded_or_approximate(d, [](auto a) { return 1 / a; }); }},
      {"sqrt", [](Decoding& d) { compute_rounded_or_approximate(d, [](auto a) { return std::sqrt(a); }); }},
      {"rsqrt", [](Decoding& d) { compute_approximate(d, [](auto a) { return 1 / std::sqrt(a); }); }},
      {"ex2", [](Decoding& d) { compute_approximate(d, [](auto a) { return std::exp2(a); }); }},
      {"lg2", [](Decoding& d) { compute_approximate(d, [](auto a) { return std::log2(a); }); }},
      {"sin", [](Decoding& d) { compute_approximate(d, [](auto a) { return std::sin(a); }); }},
      {"cos", [](Decoding& d) { compute_approximate(d, [](auto a) { return std::cos(a); }); }},
      {"tanh", [](Decoding& d) { compute_approximate(d, [](auto a) { return std::tanh(a); }); }},
      {"abs", [](Decoding& d) { compute_float(d, [](auto a) { return std::abs(a); }); }},
      {"neg", [](Decoding& d) { compute_float(d, [](auto a) { return -a; }); }},
      {"min", decode_extreme<false>},
      {"max", decode_extreme<true>},
      {"copysign", decode_copysign},
      {"testp", decode_testp},
  };
}

}  // namespace gradplan::simulator
