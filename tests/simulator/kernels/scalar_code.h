#pragma once

// Plain C++ that is compiled twice, by LLVM to PTX and for the host, and must give the same bits. It is
// freestanding, and its behaviour is defined for all inputs.

namespace gradplan::simulator::scalar_code {

using Word = unsigned long long;
constexpr int kResultCount = 110;

template <class Signed, class Unsigned>
void integer_results(Word a, Word b, Word*& out) {
  constexpr unsigned kBits = 8 * sizeof(Unsigned);
  const auto x = static_cast<Signed>(a);
  const auto y = static_cast<Signed>(b);
  const auto u = static_cast<Unsigned>(a);
  const auto v = static_cast<Unsigned>(b);
  const unsigned shift = v % kBits;
  *out++ = static_cast<long long>(static_cast<Signed>(a * b + a));
  *out++ = y == 0 || y == -1 ? 0 : x / y;
  *out++ = y == 0 || y == -1 ? 0 : x % y;
  *out++ = v == 0 ? 0 : u / v;
  *out++ = x / 7;
  *out++ = u % 10;
  *out++ = x >> shift;
  *out++ = static_cast<Unsigned>(Word{u} << shift | Word{u} >> (kBits - shift) % kBits);
  *out++ = static_cast<long long>(x < y ? x : y);
  *out++ = u < v ? v - u : u - v;
  *out++ = u >> 3 & 15;
  *out++ = static_cast<Word>(static_cast<__int128>(x) * y >> kBits);
  *out++ = static_cast<Word>((static_cast<unsigned __int128>(u) * v + a) >> 64);
  *out++ = __builtin_popcountll(u) + (u == 0 ? 0 : __builtin_clzll(u) + 100 * __builtin_ctzll(u));
  *out++ = (x < y) != (u < v) && x != 3;
  *out++ = __builtin_bit_cast(unsigned, static_cast<float>(x));
  *out++ = __builtin_bit_cast(Word, static_cast<double>(u));
}

template <class Float, class Unsigned>
void float_results(Word a, Word b, Word*& out) {
  const auto x = __builtin_bit_cast(Float, static_cast<Unsigned>(a));
  const auto y = __builtin_bit_cast(Float, static_cast<Unsigned>(b));
  const auto put = [&](double value) {
    *out++ = __builtin_isnan(value) ? 1 : __builtin_bit_cast(Word, value);
  };
  put(x + y);
  put(x * y - x);
  put(x / y);
  put(x < y ? -x : y);
  put(static_cast<float>(x));
  put(__builtin_fma(x, y, x));
  put(__builtin_fmaf(x, y, y));
  put(__builtin_sqrt(x));
  put(__builtin_floor(x));
  put(__builtin_ceil(x));
  put(__builtin_trunc(x));
  put(__builtin_rint(x));
  put(__builtin_round(x));
  put(__builtin_isnan(y) ? 0 : __builtin_copysign(x, y));
  *out++ = (x < y) + 2 * (x >= y) + 4 * (x != y) + 8 * (__builtin_isinf(x) != 0) +
           16 * (__builtin_isnormal(y) != 0);
  *out++ = __builtin_fabs(x) < 2e9 ? static_cast<int>(x) : 0;
  *out++ = x >= 0 && x < 1e19 ? static_cast<Word>(x) : 0;
}

[[gnu::noinline]] inline Word collatz_steps(Word value) {
  Word steps = 0;
  for (; value > 1; ++steps) value = value % 2 == 0 ? value / 2 : 3 * value + 1;
  return steps;
}

inline void all_results(Word a, Word b, Word* out) {
  integer_results<signed char, unsigned char>(a, b, out);
  integer_results<short, unsigned short>(a, b, out);
  integer_results<int, unsigned>(a, b, out);
  integer_results<long long, Word>(a, b, out);
  float_results<float, unsigned>(a, b, out);
  float_results<double, Word>(a, b, out);
  *out++ = __builtin_bswap64(a);
  *out++ = collatz_steps(a % 1000);

  static constexpr short kTable[] = {3, -1, 4, -1, 5, -9, 2, 0};
  Word local[8];
  for (int i = 0; i < 8; ++i) local[i] = a * kTable[(b + i) % 8];
  *out++ = local[a % 8];

  switch (b % 7) {
    case 0: out[0] = a; break;
    case 1: out[1] = b; break;
    case 2: out[2] = a ^ b; break;
    case 3: out[3] = a - b; break;
    case 4: out[4] = 4; break;
    default: break;
  }
}

}  // namespace gradplan::simulator::scalar_code
