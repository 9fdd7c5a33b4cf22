#include <numeric>
#include <random>

#include "simulator/instructions/vectorised.h"
#include "tests/simulator/machine.h"

namespace gradplan::simulator {
namespace {

/// Code that leaves a result in the first of %d0, %r0, %h0 and %p0 that it names.
struct Case {
  std::string code;
  uint64_t expected;
};

void expect_results(std::initializer_list<Case> cases, const std::string& declarations = "") {
  for (const Case& tested : cases) {
    const std::string& code = tested.code;
    const auto names = [&](const char* name) { return code.find(name) != std::string::npos; };
    const char* store = names("%d0")   ? "st.global.b64 [%a], %d0;"
                        : names("%r0") ? "st.global.b32 [%a], %r0;"
                        : names("%h0") ? "st.global.b16 [%a], %h0;"
                                       : "@%p0 st.global.b8 [%a], 1;";
    Machine machine;
    const uint64_t result = machine.upload<uint64_t>({0});
    const uint64_t data = machine.upload<uint64_t>({0x8877665544332211, 0xffeeddccbbaa9980});
    EXPECT_NO_THROW(machine.run(kernel_with(code + store, declarations), "k", shape(1, 1), {result, data}))
        << code;
    EXPECT_EQ(machine.download<uint64_t>(result)[0], tested.expected) << code;
  }
}

/// What each thread of one block leaves in %r0.
std::vector<uint32_t> per_thread(const std::string& code, uint32_t threads) {
  Machine machine;
  const uint64_t results = machine.memory.allocate(4 * threads);
  machine.run(kernel_with(code + "st.global.b32 [%at], %r0;"), "k", shape(1, threads), {results, 0});
  return machine.download<uint32_t>(results);
}

TEST(Instructions, IntegerArithmetic) {
  expect_results({
      {"add.s32 %r0, 0x7fffffff, 1;", 0x80000000},
      {"add.sat.s32 %r0, 0x7fffffff, 1;", 0x7fffffff},
      {"sub.sat.s32 %r0, -2147483648, 1;", 0x80000000},
      {"add.u32 %r1, -1, 1; cvt.u64.u32 %d0, %r1;", 0},
      {"mul.wide.s32 %d0, -2, 0x7fffffff;", 0xffffffff00000002},
      {"mul.wide.u32 %d0, -1, -1;", 0xfffffffe00000001},
      {"mul.hi.s32 %r0, -2, 3;", 0xffffffff},
      {"mul.hi.u64 %d0, -1, -1;", 0xfffffffffffffffe},
      {"mul.hi.s64 %d0, -1, -1;", 0},
      {"mad.hi.u16 %h0, 0x8000, 6, 1;", 4},
      {"div.s32 %r0, -7, 2;", 0xfffffffd},
      {"rem.s32 %r0, -7, 2;", 0xffffffff},
      {"div.u16 %h0, -1, 2;", 0x7fff},
      {"div.s64 %d0, 0x8000000000000000, -1;", 0x8000000000000000},
      {"min.s16 %h0, -1, 1;", 0xffff},
      {"min.u16 %h0, -1, 1;", 1},
      {"max.s32.relu %r0, -3, -4;", 0},
      {"mov.b32 %r1, 0x0001ffff; add.s16x2 %r0, %r1, %r1;", 0x0002fffe},
      {"abs.s32 %r0, -5;", 5},
      {"sad.u32 %r0, 3, 10, 100;", 107},
      {"add.cc.u32 %r1, -1, 1; addc.u32 %r0, 5, 0;", 6},
      {"sub.cc.u64 %d1, 0, 1; subc.u64 %d0, 5, 0;", 4},
      {"mad.lo.cc.u32 %r1, -1, 1, 1; madc.hi.u32 %r0, -1, 4, 0;", 4},
  });
}

TEST(Instructions, Bits) {
  expect_results({
      {"shl.b32 %r0, 1, 32;", 0},
      {"shr.s32 %r0, 0x80000000, 99;", 0xffffffff},
      {"shr.u16 %h0, -1, 4;", 0x0fff},
      {"shr.u64 %d0, -1, 64;", 0},
      {"shf.l.wrap.b32 %r0, 0xab000000, 0x00123456, 40;", 0x123456ab},
      {"shf.r.clamp.b32 %r0, 1, 2, 40;", 2},
      {"bfe.u32 %r0, 0x12345678, 8, 12;", 0x456},
      {"bfe.s32 %r0, 0x00000f00, 8, 4;", 0xffffffff},
      {"bfe.s32 %r0, 0x80000000, 28, 8;", 0xfffffff8},
      {"bfe.s32 %r0, -1, 4, 0;", 0},
      {"bfi.b32 %r0, 0xabc, 0x11111111, 4, 8;", 0x11111bc1},
      {"bmsk.clamp.b32 %r0, 28, 8;", 0xf0000000},
      {"szext.clamp.s32 %r0, 0x1f, 5;", 0xffffffff},
      {"prmt.b32 %r0, 0x33221100, 0x77665584, 0x7c50U;", 0x77ff5500},
      {"lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a;", 0x6a},
      {"clz.b32 %r0, 0;", 32},
      {"clz.b64 %r0, 0x100;", 55},
      {"popc.b32 %r0, -1;", 32},
      {"bfind.s32 %r0, -9;", 3},
      {"bfind.u32 %r0, 0;", 0xffffffff},
      {"bfind.shiftamt.u32 %r0, 1;", 31},
      {"brev.b32 %r0, 6;", 0x60000000},
      {"cnot.b32 %r0, 0;", 1},
      {"mov.pred %p1, -1; not.pred %p0, %p1;", 0},
      {"mov.b32 %r1, 1; mov.b32 %r2, -2; mov.b64 %d0, {%r1, %r2};", 0xfffffffe00000001},
      {"mov.b64 %d1, 0x500000006; mov.b64 {_, %r0}, %d1;", 5},
  });
}

TEST(Instructions, FloatArithmetic) {
  expect_results({
      {"add.rn.f32 %r0, 0f3F800000, 0f30000000;", 0x3f800000},
      {"add.rp.f32 %r0, 0f3F800000, 0f30000000;", 0x3f800001},
      {"sub.rz.f32 %r0, 0f3F800000, 0f30000000;", 0x3f7fffff},
      {"fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000},
      {"fma.rm.f32 %r0, 0fBF800001, 0f3F800001, 0f00000000;", 0xbf800003},
      {"div.rn.f32 %r0, 1.0, 3.0;", 0x3eaaaaab},
      {"div.rz.f32 %r0, 1.0, 3.0;", 0x3eaaaaaa},
      {"rcp.rp.f64 %d0, 3.0;", 0x3fd5555555555556},
      {"sqrt.rn.f64 %d0, 2.0;", 0x3ff6a09e667f3bcd},
      {"sqrt.rn.f32 %r0, -1.0;", 0x7fffffff},
      {"ex2.approx.ftz.f32 %r0, -130.0;", 0},
      {"mul.f32 %r0, 0f80000001, 1.0;", 0x80000001},
      {"mul.ftz.f32 %r0, 0f80000001, 1.0;", 0x80000000},
      {"add.sat.f32 %r0, 0.75, 0.75;", 0x3f800000},
      {"max.f32 %r0, 0f7FC00000, 1.0;", 0x3f800000},
      {"max.NaN.f32 %r0, 1.0, 0f7FC00000;", 0x7fffffff},
      {"min.f32 %r0, 0.0, -0.0;", 0x80000000},
      {"max.f32 %r0, -0.0, 0.0;", 0},
      {"copysign.f32 %r0, -2.0, 1.0;", 0xbf800000},
      {"neg.f64 %d0, 0.0;", 0x8000000000000000},
      {"testp.subnormal.f32 %p0, 0f00000001;", 1},
      {"testp.finite.f64 %p0, 0d7FF0000000000000;", 0},
  });
}

TEST(Instructions, Comparisons) {
  expect_results({
      {"setp.lt.s32 %p0, -1, 0;", 1},
      {"setp.lt.u32 %p0, -1, 0;", 0},
      {"setp.hs.u64 %p0, -1, 1;", 1},
      {"setp.ne.f32 %p0, 0f7FC00000, 1.0;", 0},
      {"setp.neu.f32 %p0, 0f7FC00000, 1.0;", 1},
      {"setp.geu.f32 %p0, 0.5, 1.0;", 0},
      {"setp.num.f64 %p0, 2.0, 1.0;", 1},
      {"setp.eq.ftz.f32 %p0, 0f00000001, 0.0;", 1},
      {"setp.eq.s32 %p1|%p0, 1, 2;", 1},
      {"mov.pred %p1, 1; setp.eq.and.s32 %p0, 1, 1, !%p1;", 0},
      {"mov.pred %p1, 0; selp.b32 %r0, 1, 2, %p1;", 2},
  });
}

TEST(Instructions, Conversions) {
  expect_results({
      {"mov.b32 %r1, 0x180; cvt.s64.s8 %d0, %r1;", 0xffffffffffffff80},
      {"cvt.sat.u8.s32 %r0, 300;", 255},
      {"cvt.sat.s8.s32 %r0, -300;", 0xffffff80},
      {"cvt.rni.s32.f32 %r0, 2.5;", 2},
      {"cvt.rmi.s32.f32 %r0, -2.25;", 0xfffffffd},
      {"cvt.rpi.f32.f32 %r0, -0.5;", 0x80000000},
      {"cvt.rzi.s32.f32 %r0, 0f7F800000;", 0x7fffffff},
      {"cvt.rzi.u32.f32 %r0, -5.0;", 0},
      {"cvt.rzi.s64.f64 %d0, 0dFFF0000000000000;", 0x8000000000000000},
      {"cvt.rzi.s32.f32 %r0, 0f7FC00000;", 0},
      {"cvt.rzi.s64.f32 %d0, 0f7FC00000;", 0x8000000000000000},
      {"cvt.rn.f32.u64 %r0, -1;", 0x5f800000},
      {"cvt.rz.f32.u64 %r0, -1;", 0x5f7fffff},
      {"cvt.rn.f32.s64 %r0, 0x1000001000000001;", 0x5d800001},  // Rounding to f64 first would give a tie.
      {"cvt.rm.f32.f64 %r0, 0.1;", 0x3dcccccc},
      {"cvt.sat.f32.f32 %r0, 0f7FC00000;", 0},
      {"cvt.rn.bf16.f32 %h0, 0f3F818000;", 0x3f82},
      {"cvt.rn.bf16.f32 %h0, 0f80000000;", 0x8000},
      {"cvt.rn.f16.f32 %h0, 65520.0;", 0x7c00},
      {"cvt.rz.f16.f32 %h0, 99999.0;", 0x7bff},
      {"cvt.rn.f16.f32 %h0, 0f33C00000;", 2},
      {"mov.b16 %h1, 0x8001; cvt.f32.f16 %r0, %h1;", 0xb3800000},
      {"mov.b16 %h1, 0x4049; cvt.f32.bf16 %r0, %h1;", 0x40490000},
      {"cvt.rn.relu.bf16x2.f32 %r0, 1.0, -1.0;", 0x3f800000},
      {"cvt.rna.tf32.f32 %r0, 0f3F801000;", 0x3f802000},
      {"cvt.rn.tf32.f32 %r0, 0f3F801000;", 0x3f800000},
      {"cvt.rn.tf32.f32 %r0, 0f3F803000;", 0x3f804000},
      {"cvt.rn.tf32.f32 %r0, 0f7F800001;", 0x7fffe000},
  });
}

TEST(Instructions, HalfArithmetic) {
  expect_results({
      {"mov.b16 %h1, 0x3fc0; mov.b16 %h2, 0x3f80; fma.rn.bf16 %h0, %h1, %h1, %h2;", 0x4050},
      // 1.5 times 1 + 2^-7 is a tie, which the tiny addend breaks.
      {"mov.b16 %h1, 0x3fc0; mov.b16 %h2, 0x3f81; mov.b16 %h3, 0x8000; fma.rn.bf16 %h0, %h1, %h2, %h3;",
       0x3fc2},
      {"mov.b16 %h1, 0x3fc0; mov.b16 %h2, 0x3f81; mov.b16 %h3, 0x8080; fma.rn.bf16 %h0, %h1, %h2, %h3;",
       0x3fc1},
      {"mov.b32 %r1, 0x4000bf00; fma.rn.relu.bf16x2 %r0, %r1, %r1, %r1;", 0x40c00000},
      {"mov.b32 %r1, 0x7fc03f80; mov.b32 %r2, 0x4000c000; max.bf16x2 %r0, %r1, %r2;", 0x40003f80},
      {"mov.b32 %r1, 0x7fc03f80; mov.b32 %r2, 0x4000c000; min.NaN.bf16x2 %r0, %r1, %r2;", 0x7fffc000},
      {"mov.b32 %r1, 0x8000bf80; neg.bf16x2 %r0, %r1;", 0x00003f80},
      {"mov.b16 %h1, 0x3f80; mov.b32 %r1, {%h2, %h1}; mov.b32 %r2, 0x40000000; setp.lt.bf16x2 %p1|%p0, %r1, "
       "%r2;",
       1},
      {"mov.b16 %h1, 0x3e00; add.rn.f16 %h0, %h1, %h1;", 0x4200},
      {"mov.b16 %h1, 0xbc00; mov.b16 %h2, 1; setp.lt.f16 %p0, %h1, %h2;", 1},
  });
}

// A block of one thread uses the general handlers.
TEST(Instructions, VectorisedFormsGiveTheGeneralResults) {
  constexpr uint32_t kCount = 1024;
  const std::vector<uint64_t> edges{0,          1,          15,         16,         31,         32,
                                    63,         64,         0x7fff,     0x8000,     0x7fffffff, 0x80000000,
                                    0x7f800000, 0xff800000, 0x7f7fffff, 0x3f808000, 0x3f818000, 0x3f801000,
                                    0x3f000000, 0x40200000, 0xffffffff, ~0ULL,      1ULL << 63, 1ULL << 32};
  std::mt19937_64 random(1);
  std::vector<uint64_t> operands(3 * kCount);
  for (uint64_t& operand : operands) operand = random() % 3 == 0 ? random() : edges[random() % edges.size()];
  for (size_t i = 0; i < edges.size() * edges.size(); ++i) {
    operands[3 * i] = edges[i / edges.size()];
    operands[3 * i + 1] = edges[i % edges.size()];
  }

  for (const auto& [name, form] : vectorised_forms()) {
    const int bits = form.result_bits;
    const std::string result = bits == 64 ? "%d0" : bits == 32 ? "%r0" : bits == 16 ? "%h0" : "%p0";
    std::string sources =
        std::string("%d1, %d2, %d3").substr(0, name.starts_with("cvta") ? 3 : 5 * form.source_count - 2);
    if (name.starts_with("mov") && form.source_count == 2) sources = fmt::format("{{{}}}", sources);
    const std::string text = kernel_with(
        fmt::format("mov.u32 %r1, %ntid.x; mad.lo.s32 %r1, %block, %r1, %t; mad.wide.u32 %d4, %r1, 24, %a;"
                    "ld.b64 %d1, [%d4]; ld.b64 %d2, [%d4+8]; ld.b64 %d3, [%d4+16]; mad.wide.u32 %d4, %r1, 8, "
                    "%b; {} {}, {}; {}",
                    name, result, sources,
                    bits == 1 ? "@%p0 st.b8 [%d4], 1;" : fmt::format("st.b{} [%d4], {};", bits, result)));
    const auto results = [&](uint32_t threads) {
      Machine machine;
      const uint64_t out = machine.upload(std::vector<uint64_t>(kCount));
      machine.run(text, "k", shape(kCount / threads, threads), {machine.upload(operands), out});
      return machine.download<uint64_t>(out);
    };
    const std::vector<uint64_t> expected = results(1);
    const std::vector<uint64_t> actual = results(32);
    const size_t i = std::ranges::mismatch(actual, expected).in1 - actual.begin();
    EXPECT_EQ(i, kCount) << fmt::format("{} of {:#x}, {:#x} gives {:#x}, not {:#x}", name, operands[3 * i],
                                        operands[3 * i + 1], actual[i], expected[i]);
  }
}

TEST(Instructions, AsyncCopies) {
  const auto copy = [](const std::string& code) {
    return "st.shared.v2.b64 [s], {-1, -1};" + code + "cp.async.wait_all; ld.shared.b64 %d0, [s+8];";
  };
  expect_results(
      {
          {copy("cp.async.cg.shared.global [s], [%b], 16;"), 0xffeeddccbbaa9980},
          {copy("cp.async.ca.shared.global [s+12], [%b+4], 4;"), 0x88776655ffffffff},
          {copy("cp.async.ca.shared.global.L2::128B [s+8], [%b], 8, 3;"), 0x332211},
          {copy("mov.b32 %r1, 10; cp.async.cg.shared.global [s], [%b], 16, %r1;"), 0x9980},
          {copy("cp.async.cg.shared.global [s], [3], 16, 0;"), 0},
          {copy("mov.pred %p1, 1; cp.async.cg.shared.global [s], [3], 16, %p1;"), 0},
      },
      ".shared .align 16 .b8 s[16];");
}

TEST(Instructions, LoadsFewerThanFourMatrices) {
  // Element i of shared memory is i. Lanes past the last row give no valid address.
  const std::string fill =
      ".shared .align 16 .b8 s[256]; mov.u32 %r1, s; mad.lo.s32 %r2, %t, 8, %r1; mad.lo.s32 %r3, %t, "
      "0x40004, 0x10000;"
      "add.s32 %r4, %r3, 0x20002; st.shared.v2.b32 [%r2], {%r3, %r4}; bar.warp.sync -1; mad.lo.s32 %r1, %t, "
      "16, %r1;";
  EXPECT_EQ(per_thread(fill + "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r1];", 32)[13],
            27U << 16 | 26);
  EXPECT_EQ(per_thread(fill + "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r5, %r0}, [%r1];", 32)[13],
            (64U + 3 * 8 + 3) << 16 | (64 + 2 * 8 + 3));
}

TEST(Instructions, Memory) {
  expect_results(
      {
          {"ld.global.s8 %r0, [%b+8];", 0xffffff80},
          {"ld.global.nc.u8 %r0, [%b+8];", 0x80},
          {"add.s64 %d1, %b, 8; ld.u16 %h0, [%d1+-2];", 0x8877},
          {"ld.global.v4.b32 {%r1, %r2, %r0, %r3}, [%b];", 0xbbaa9980},
          {"st.global.v2.b16 [%b], {1, 2}; ld.global.b64 %d0, [%b];", 0x8877665500020001},
          {"ld.global.s32 %d0, [%b+8];", 0xffffffffbbaa9980},
          {"ld.global.v2.b64 {%d1, %d0}, [%b];", 0xffeeddccbbaa9980},
          {"ld.global.v4.b8 {%h1, %h2, %h0, %h3}, [%b];", 0x33},
          {"createpolicy.fractional.L2::evict_last.b64 %d1, 1.0; prefetch.global.L2 [%b+64];"
           "ld.global.nc.L1::no_allocate.L2::cache_hint.b32 %r0, [%b], %d1;",
           0x44332211},
          {"ld.const.b32 %r0, [table+4];", 0xfffffffe},
          {"mov.u64 %d1, table; cvta.const.u64 %d2, %d1; ld.b32 %r0, [%d2+8];", 0},
          {"mov.u32 %r1, s; st.shared.b32 [%r1+4], 7; cvta.shared.u64 %d1, s; ld.b32 %r0, [%d1+4];", 7},
          {".local .align 8 .b8 l[8]; cvta.local.u64 %d1, l; st.b64 [%d1], 9; ld.local.b64 %d0, [l];", 9},
          {"mov.b64 %d1, b; ld.param.u64 %d2, [%d1]; sub.s64 %d0, %d2, %b;", 0},
          {"atom.global.min.s32 %r1, [%b], -1; ld.global.b32 %r2, [%b]; add.s32 %r0, %r1, %r2;", 0x44332210},
          {"atom.global.cas.b32 %r1, [%b], 0x44332211, 5; ld.global.b32 %r0, [%b];", 5},
      },
      ".const .align 4 .s32 table[3] = {1, -2}; .shared .align 4 .b8 s[8];");
}

TEST(Instructions, ControlFlow) {
  expect_results(
      {
          {"mov.b32 %r0, 0; L: add.s32 %r0, %r0, 3; setp.ge.s32 %p1, %r0, 10; @!%p1 bra L;", 12},
          {"mov.b32 %r0, 1; T: .branchtargets A, B; brx.idx %r0, T; A: mov.b32 %r0, 5; B:", 1},
          {"mov.b32 %r0, 1; { .reg .b32 %r0; mov.b32 %r0, 2; }", 1},
          {"{ .param .b32 x; .param .b32 y; st.param.b32 [x], 21; call.uni (y), twice, (x);"
           "  ld.param.b32 %r0, [y]; }",
           42},
      },
      ".func (.param .b32 out) twice(.param .b32 in) { .reg .b32 %r0; ld.param.b32 %r0, [in];"
      " add.s32 %r0, %r0, %r0; st.param.b32 [out], %r0; ret; trap; }");
}

TEST(Instructions, Shuffles) {
  using Values = std::vector<uint32_t>;
  // Segments of four lanes.
  EXPECT_EQ(per_thread("shfl.sync.up.b32 %r0, %t, 1, 0x1c00, 0xff;", 8), (Values{0, 0, 1, 2, 4, 4, 5, 6}));
  EXPECT_EQ(per_thread("shfl.sync.down.b32 %r0, %t, 2, 0x1c1f, 0xff;", 8), (Values{2, 3, 2, 3, 6, 7, 6, 7}));
  EXPECT_EQ(per_thread("shfl.sync.idx.b32 %r0, %t, 5, 0x1c1f, 0xff;", 8), (Values{1, 1, 1, 1, 5, 5, 5, 5}));
  EXPECT_EQ(per_thread("mov.b32 %r0, %t; shfl.sync.bfly.b32 %r0, %r0, 1, 31, 15;", 4), (Values{1, 0, 3, 2}));
  EXPECT_EQ(per_thread("shfl.sync.up.b32 %r1|%p0, %t, 2, 0, 15; selp.b32 %r0, 1, 0, %p0;", 4),
            (Values{0, 0, 1, 1}));
}

TEST(Instructions, ShuffleWaitsForLanesOnALaterPath) {
  EXPECT_EQ(per_thread("mov.b32 %r1, 1; setp.eq.s32 %p0, %t, 1; @%p0 bra DETOUR;"
                       "BACK: shfl.sync.bfly.b32 %r0, %r1, 1, 31, 3; bra END;"
                       "DETOUR: mov.b32 %r1, 9; bra BACK; END:",
                       2),
            (std::vector<uint32_t>{9, 1}));
}

TEST(Instructions, VotesAndWarpReductions) {
  const std::string odd = "and.b32 %r1, %t, 1; setp.eq.s32 %p1, %r1, 1;";
  EXPECT_EQ(per_thread(odd + "vote.sync.ballot.b32 %r0, !%p1, -1;", 32)[7], 0x55555555U);
  EXPECT_EQ(per_thread(odd + "vote.sync.any.pred %p0, %p1, -1; selp.b32 %r0, 1, 0, %p0;", 32)[0], 1U);
  EXPECT_EQ(per_thread(odd + "vote.sync.all.pred %p0, %p1, -1; selp.b32 %r0, 1, 0, %p0;", 32)[1], 0U);
  EXPECT_EQ(per_thread("redux.sync.add.u32 %r0, %t, -1;", 64)[40], 1520U);
  EXPECT_EQ(per_thread("mov.u32 %r0, %lanemask_lt;", 64)[35], 7U);
}

TEST(Instructions, ReducingBarriers) {
  const std::string last = "setp.eq.s32 %p1, %t, 69;";
  EXPECT_EQ(per_thread(last + "bar.red.popc.u32 %r0, 0, !%p1;", 70)[0], 69U);
  EXPECT_EQ(per_thread(last + "bar.red.or.pred %p0, 0, %p1; selp.b32 %r0, 1, 0, %p0;", 70)[0], 1U);
  EXPECT_EQ(per_thread(last + "barrier.red.and.pred %p0, 0, !%p1; selp.b32 %r0, 1, 0, %p0;", 70)[0], 0U);
}

TEST(Instructions, ThreeDimensionalLaunch) {
  Machine machine;
  const uint64_t out = machine.memory.allocate(4 * 144);
  machine.run(kernel_with("mov.u32 %r1, %ctaid.z; mov.u32 %r2, %ctaid.y; mov.u32 %r3, %nctaid.y;"
                          "mad.lo.s32 %r0, %r1, %r3, %r2;"
                          "mov.u32 %r1, %tid.z; mov.u32 %r2, %ntid.z; mad.lo.s32 %r0, %r0, %r2, %r1;"
                          "mov.u32 %r1, %tid.y; mov.u32 %r2, %ntid.y; mad.lo.s32 %r0, %r0, %r2, %r1;"
                          "mov.u32 %r2, %ntid.x; mad.lo.s32 %r0, %r0, %r2, %t;"
                          "mad.wide.u32 %d0, %r0, 4, %a; st.global.b32 [%d0], %r0;"),
              "k", {{1, 3, 2}, {2, 3, 4}}, {out, 0});
  std::vector<uint32_t> expected(144);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(machine.download<uint32_t>(out), expected);
}

}  // namespace
}  // namespace gradplan::simulator
