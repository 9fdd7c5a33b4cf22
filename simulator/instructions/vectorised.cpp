#include "simulator/instructions/vectorised.h"

#include <bit>
#include <cmath>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include "simulator/instructions/comparison.h"
#include "simulator/instructions/float_bits.h"
#include "simulator/interpreter/warp.h"

namespace gradplan::simulator {
namespace {

using Words = RegisterFile::Words;
using Table = std::multimap<std::string, VectorisedForm, std::less<>>;

/// A predicate, in the lowest bit. It is as wide as its neighbours, which a `bool` is not.
enum class Predicate : uint32_t {};

constexpr uint32_t bit(Predicate predicate) { return static_cast<uint32_t>(predicate) & 1; }

/// An operand that is not a register: the form's option.
enum class Option : uint32_t {};

template <class T>
class Reader {
 public:
  Reader(const Instruction& instruction, const RegisterFile& registers, int source)
      : low_(registers.low(instruction.sources[source])),
        high_(registers.high(instruction.sources[source])),
        option_(instruction.form.option) {}

  T operator[](int lane) const {
    if constexpr (std::is_same_v<T, Option>) {
      return Option{option_};
    } else if constexpr (sizeof(T) == 8) {
      return std::bit_cast<T>(Bits{high_[lane]} << 32 | low_[lane]);
    } else if constexpr (sizeof(T) == 4) {
      return std::bit_cast<T>(low_[lane]);
    } else {
      return static_cast<T>(low_[lane]);
    }
  }

 private:
  const Words& low_;
  const Words& high_;
  uint32_t option_;
};

template <class Function, class Result, class... Sources>
[[gnu::flatten]] void run(const Instruction& instruction, Warp& warp, LaneMask lanes) {
  RegisterFile& registers = warp.registers();
  Words low;
  Words high;
  [&]<int... kSource>(std::integer_sequence<int, kSource...>) {
    [&](const Reader<Sources>... sources) {
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const Result result = Function{}(sources[lane]...);
        if constexpr (std::is_same_v<Result, float>) {
          low[lane] = f32_result(result);
        } else {
          low[lane] = static_cast<uint32_t>(result);
          if constexpr (sizeof(Result) == 8) high[lane] = static_cast<Bits>(result) >> 32;
        }
      }
    }(Reader<Sources>(instruction, registers, kSource)...);
  }(std::make_integer_sequence<int, sizeof...(Sources)>{});
  registers.set_low(instruction.results[0], lanes, low);
  if constexpr (sizeof(Result) == 8) registers.set_high(instruction.results[0], lanes, high);
}

template <class Function, class Result, class... Sources>
VectorisedForm form_of(Result (Function::* /*unused*/)(Sources...) const) {
  return {run<Function, Result, Sources...>, (!std::is_same_v<Sources, Option> + ...),
          std::is_same_v<Result, Predicate> ? 1 : 8 * int{sizeof(Result)}};
}

[[gnu::noinline, gnu::cold]] void add_names(Table& table, std::initializer_list<const char*> names,
                                            size_t bits, VectorisedForm form) {
  for (const char* name : names) table.emplace(fmt::format(fmt::runtime(name), bits), form);
}

/// Adds a lambda whose parameters say how to read the registers. `{}` in a name stands for the width of `T`.
template <class T = uint32_t, class Function>
void add(Table& table, std::initializer_list<const char*> names, Function /*unused*/) {
  add_names(table, names, 8 * sizeof(T), form_of(&Function::operator()));
}

template <class T>
void add_comparisons(Table& table, char kind, std::initializer_list<const char*> comparisons) {
  for (const char* comparison : comparisons) {
    add<T>(table, {fmt::format("setp.{}.{}{{}}", comparison, kind).c_str()}, [](T a, T b, Option relations) {
      return Predicate{holds(static_cast<uint32_t>(relations), a, b)};
    });
  }
}

template <class U>
void add_integers(Table& table) {
  using S = std::make_signed_t<U>;
  using Promoted = std::common_type_t<U, uint32_t>;
  static constexpr uint32_t kBits = 8 * sizeof(U);
  add<U>(table, {"mov.b{}", "mov.u{}", "mov.s{}", "mov.f{}"}, [](U a) { return a; });
  add<U>(table, {"selp.b{}", "selp.u{}", "selp.s{}", "selp.f{}"},
         [](U a, U b, Predicate p) { return bit(p) != 0 ? a : b; });
  add<U>(table, {"add.s{}", "add.u{}"}, [](U a, U b) -> U { return a + b; });
  add<U>(table, {"sub.s{}", "sub.u{}"}, [](U a, U b) -> U { return a - b; });
  add<U>(table, {"neg.s{}"}, [](U a) -> U { return -a; });
  add<U>(table, {"mul.lo.s{}", "mul.lo.u{}"}, [](U a, U b) -> U { return Promoted{a} * b; });
  add<U>(table, {"mad.lo.s{}", "mad.lo.u{}"}, [](U a, U b, U c) -> U { return Promoted{a} * b + c; });
  add<U>(table, {"min.s{}"}, [](S a, S b) { return a < b ? a : b; });
  add<U>(table, {"max.s{}"}, [](S a, S b) { return a < b ? b : a; });
  add<U>(table, {"min.u{}"}, [](U a, U b) { return a < b ? a : b; });
  add<U>(table, {"max.u{}"}, [](U a, U b) { return a < b ? b : a; });
  add<U>(table, {"and.b{}"}, [](U a, U b) -> U { return a & b; });
  add<U>(table, {"or.b{}"}, [](U a, U b) -> U { return a | b; });
  add<U>(table, {"xor.b{}"}, [](U a, U b) -> U { return a ^ b; });
  add<U>(table, {"not.b{}"}, [](U a) -> U { return ~a; });
  add<U>(table, {"shl.b{}"},
         [](U a, uint32_t n) -> U { return (Promoted{a} << n % kBits) & -Promoted{n < kBits}; });
  add<U>(table, {"shr.u{}", "shr.b{}"},
         [](U a, uint32_t n) -> U { return (Promoted{a} >> n % kBits) & -Promoted{n < kBits}; });
  add<U>(table, {"shr.s{}"}, [](S a, uint32_t n) -> S { return a >> (n < kBits ? n : kBits - 1); });
  add_comparisons<S>(table, 's', {"eq", "ne", "lt", "le", "gt", "ge"});
  add_comparisons<U>(table, 'u', {"eq", "ne", "lt", "le", "gt", "ge"});
  add_comparisons<U>(table, 'b', {"eq", "ne"});
}

/// Instructions between `Narrow` and the type of twice its width.
template <class Narrow, class Wide>
void add_widening(Table& table) {
  using S = std::make_signed_t<Narrow>;
  using WideS = std::make_signed_t<Wide>;
  static constexpr uint32_t kBits = 8 * sizeof(Narrow);
  add<Narrow>(table, {"mul.wide.u{}"}, [](Narrow a, Narrow b) { return Wide{a} * b; });
  add<Narrow>(table, {"mul.wide.s{}"}, [](S a, S b) { return WideS{a} * b; });
  add<Narrow>(table, {"mad.wide.u{}"}, [](Narrow a, Narrow b, Wide c) { return Wide{a} * b + c; });
  add<Narrow>(table, {"mad.wide.s{}"}, [](S a, S b, Wide c) { return static_cast<Wide>(WideS{a} * b) + c; });
  add<Narrow>(table, {"mul.hi.u{}"}, [](Narrow a, Narrow b) -> Narrow { return Wide{a} * b >> kBits; });
  add<Narrow>(table, {"mul.hi.s{}"}, [](S a, S b) -> S { return WideS{a} * b >> kBits; });
  add<Wide>(table, {"mov.b{}"}, [](Narrow low, Narrow high) { return Wide{high} << kBits | low; });
}

void add_conversions(Table& table) {
  add(table, {"cvt.u64.u32"}, [](uint32_t a) { return uint64_t{a}; });
  add(table, {"cvt.s64.s32"}, [](int32_t a) { return int64_t{a}; });
  add(table, {"cvt.u64.u16"}, [](uint16_t a) { return uint64_t{a}; });
  add(table, {"cvt.u32.u64"}, [](uint32_t a) { return a; });
  add(table, {"cvt.u32.u16"}, [](uint16_t a) { return uint32_t{a}; });
  add(table, {"cvt.s32.s16"}, [](int16_t a) { return int32_t{a}; });
  add(table, {"cvt.u16.u32", "cvt.u16.u64"}, [](uint16_t a) { return a; });
  add(table, {"cvt.rn.f32.s32"}, [](int32_t a) { return static_cast<float>(a); });
  add(table, {"cvt.rn.f32.u32"}, [](uint32_t a) { return static_cast<float>(a); });
  add(table, {"cvt.rni.f32.f32"}, [](float a) { return std::rint(a); });
  add(table, {"cvt.sat.f32.f32"}, [](float a) { return saturate_float(a); });
  add(table, {"cvt.rna.tf32.f32"}, [](uint32_t a) { return round_to_tf32(a); });
  add(table, {"cvt.rn.tf32.f32"}, [](uint32_t a) { return round_to_even_tf32(a); });
  add(table, {"cvt.rn.bf16.f32"}, [](uint32_t a) -> uint16_t { return round_to_bf16(a); });
  add(table, {"cvt.rn.bf16x2.f32"},
      [](uint32_t a, uint32_t b) { return round_to_bf16(a) << 16 | round_to_bf16(b); });
  add(table, {"cvt.rn.f16.f32"}, [](uint32_t a) -> uint16_t { return round_to_f16(a); });
  add(table, {"cvt.rn.f16x2.f32"},
      [](uint32_t a, uint32_t b) { return round_to_f16(a) << 16 | round_to_f16(b); });
  add(table, {"cvt.f32.f16"}, [](uint32_t a) { return from_f16(a); });
  add(table, {"cvt.f32.bf16"}, [](uint32_t a) { return std::bit_cast<float>(a << 16); });
}

/// Orders floats as integers, with -0 below +0.
int32_t rank(float value) {
  const auto bits = std::bit_cast<int32_t>(value);
  return bits ^ (bits >> 31 & 0x7fffffff);
}

template <bool kMaximum, bool kKeepNan>
void add_extreme(Table& table, const char* name) {
  add(table, {name}, [](float a, float b) {
    const float chosen = (rank(a) < rank(b)) == kMaximum ? b : a;
    const float unless_a = std::isnan(b) ? (kKeepNan ? b : a) : chosen;
    return std::isnan(a) ? (kKeepNan ? a : b) : unless_a;
  });
}

void add_floats(Table& table) {
  add(table, {"add.f32", "add.rn.f32"}, [](float a, float b) { return a + b; });
  add(table, {"sub.f32", "sub.rn.f32"}, [](float a, float b) { return a - b; });
  add(table, {"mul.f32", "mul.rn.f32"}, [](float a, float b) { return a * b; });
  add(table, {"div.rn.f32", "div.full.f32", "div.approx.f32"}, [](float a, float b) { return a / b; });
  add(table, {"fma.rn.f32", "fma.rm.f32"}, [](float a, float b, float c) { return std::fma(a, b, c); });
  add(table, {"rcp.rn.f32", "rcp.approx.f32"}, [](float a) { return 1 / a; });
  add(table, {"sqrt.rn.f32", "sqrt.approx.f32"}, [](float a) { return std::sqrt(a); });
  add(table, {"rsqrt.approx.f32"}, [](float a) { return 1 / std::sqrt(a); });
  add(table, {"ex2.approx.f32"}, [](float a) { return std::exp2(a); });
  add(table, {"ex2.approx.ftz.f32"}, [](float a) { return flush_subnormal(std::exp2(a)); });
  add(table, {"neg.f32"}, [](float a) { return -a; });
  add(table, {"abs.f32"}, [](float a) { return std::abs(a); });
  add(table, {"copysign.f32"}, [](uint32_t a, uint32_t b) { return (a & 0x80000000) | (b & 0x7fffffff); });
  add_extreme<false, false>(table, "min.f32");
  add_extreme<true, false>(table, "max.f32");
  add_extreme<false, true>(table, "min.NaN.f32");
  add_extreme<true, true>(table, "max.NaN.f32");
  add_comparisons<float>(
      table, 'f',
      {"eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan"});
}

void add_others(Table& table) {
  add(table, {"mov.pred"}, [](Predicate a) { return a; });
  add(table, {"not.pred"}, [](Predicate a) { return Predicate{bit(a) ^ 1}; });
  add(table, {"and.pred"}, [](Predicate a, Predicate b) { return Predicate{bit(a) & bit(b)}; });
  add(table, {"or.pred"}, [](Predicate a, Predicate b) { return Predicate{bit(a) | bit(b)}; });
  add(table, {"xor.pred"}, [](Predicate a, Predicate b) { return Predicate{bit(a) ^ bit(b)}; });
  add(table, {"cvta.to.global.u64", "cvta.global.u64", "cvta.to.shared.u64", "cvta.shared.u64"},
      [](uint64_t address, uint64_t shift) { return address + shift; });
  add(table, {"bfe.u32"}, [](uint32_t a, uint32_t position, uint32_t length) {
    position &= 0xff;
    length &= 0xff;
    return a >> position % 32 & -uint32_t{position < 32} & ~(~0U << length % 32 & -uint32_t{length < 32});
  });
  add(table, {"shf.l.wrap.b32"},
      [](uint32_t a, uint32_t b, uint32_t n) { return b << n % 32 | a >> 1 >> (31 - n % 32); });
}

}  // namespace

const Table& vectorised_forms() {
  static const Table kTable = [] {
    Table table;
    add_integers<uint16_t>(table);
    add_integers<uint32_t>(table);
    add_integers<uint64_t>(table);
    add_widening<uint16_t, uint32_t>(table);
    add_widening<uint32_t, uint64_t>(table);
    add_conversions(table);
    add_floats(table);
    add_others(table);
    return table;
  }();
  return kTable;
}

}  // namespace gradplan::simulator
