#include "tests/simulator/faults_fixture.h"

namespace gradplan::simulator {
namespace {

TEST_F(Faults, UnknownPtxIsRejectedEvenIfItNeverRuns) {
  EXPECT_TRUE(mentions(run("ret;\nfrobnicate.b32 %r0;"), {"unsupported PTX", "line 3", "frobnicate"}));
  EXPECT_TRUE(mentions(run("add.s32.wild %r0, 1, 2;"), {"suffix .wild"}));
  EXPECT_TRUE(mentions(run("add.s32 %r0, 1;"), {"too few operands"}));
  EXPECT_TRUE(mentions(run("add.s32 %r0, 1, 2, 3;"), {"too many operands"}));
  EXPECT_TRUE(mentions(run("mov.b32 %r8, 1;"), {"unknown name '%r8'"}));
  EXPECT_TRUE(mentions(run("add.rz.f16 %h0, %h1, %h2;"), {"add.rz.f16"}));
  EXPECT_TRUE(mentions(run(".shared .b8 huge[49153];"), {"static shared memory"}));
  EXPECT_TRUE(mentions(run("{"), {"the end of the text"}));
}

TEST_F(Faults, ArgumentRangesMustFitTheKernelAndTheMemory) {
  EXPECT_TRUE(mentions(run("", shape(1, 1), "r:4"), {"1 pointers", "2 parameters"}));
  EXPECT_TRUE(mentions(run("", shape(1, 1), "r:4 x:4"), {"'x:4'"}));
  EXPECT_TRUE(mentions(run("", shape(1, 1), "r:4 w:513"), {"out of bounds", "argument 1"}));
  EXPECT_EQ(run("", shape(1, 1), "r:0 w:512"), "");
}

TEST_F(Faults, GlobalOutOfBounds) {
  EXPECT_TRUE(mentions(run("st.global.b32 [%bt+260], 0;"),
                       {"out of bounds", "kernel 'k'", "block (0,0,0), thread (63,0,0)", "PTX line 2",
                        "writes 4 bytes at global address 0x2000", "offset 768"}));
  EXPECT_TRUE(mentions(run("ld.global.b32 %r0, [%a+-4];"), {"out of bounds", "offset -4"}));
  EXPECT_TRUE(mentions(run("ld.global.b32 %r0, [0];"), {"out of bounds", "address 0x0"}));
}

TEST_F(Faults, OverrunIntoTheNeighbouringArgument) {
  const std::string body = "ld.global.b32 %r0, [%at+4];";
  EXPECT_EQ(run(body), "");
  EXPECT_TRUE(
      mentions(run(body, shape(1, 64), "r:256 r:256"),
               {"out of bounds", "thread (63,0,0)", "offset 256 of argument 0, which has 256 bytes"}));
}

TEST_F(Faults, AccessOfTheWrongKind) {
  EXPECT_TRUE(
      mentions(run("st.global.b32 [%at], 0;", shape(1, 1), "r:256 w:256"), {"forbidden", "read-only"}));
  EXPECT_TRUE(
      mentions(run("ld.global.b32 %r0, [%bt];", shape(1, 1), "r:256 w:256"), {"forbidden", "write-only"}));
  EXPECT_TRUE(mentions(run("cvta.const.u64 %d0, c; st.b32 [%d0], 0;"), {"read-only"}));
  EXPECT_TRUE(mentions(run("cvta.shared.u64 %d0, s; st.global.b32 [%d0], 0;"), {"is for global memory"}));
}

TEST_F(Faults, OnChipOutOfBounds) {
  EXPECT_TRUE(mentions(run("mov.u32 %r0, next;" + kShared + "st.shared.b32 [%r7+4], 0;"),
                       {"out of bounds", "shared address", "offset 256 of s"}));
  EXPECT_EQ(run("st.shared.b32 [dynamic+12], 0;", shape(1, 1, 16)), "");
  EXPECT_TRUE(
      mentions(run("st.shared.b32 [dynamic+16], 0;", shape(1, 1, 16)), {"offset 16 of dynamic shared"}));
  EXPECT_TRUE(mentions(run(".local .b32 l[2]; st.local.b32 [l+8], 0;"), {"out of bounds", "local address"}));
}

TEST_F(Faults, Misaligned) {
  EXPECT_TRUE(mentions(run("ld.global.b32 %r0, [%a+2];"), {"misaligned", "offset 2"}));
  EXPECT_TRUE(mentions(run("ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%a+8];"), {"misaligned", "16 bytes"}));
  EXPECT_TRUE(mentions(run("st.shared.b64 [s], 0;"), {"misaligned", "shared address"}));
  EXPECT_TRUE(mentions(run(".local .b32 l[2]; st.local.b32 [l+1], 0;"), {"misaligned", "local address"}));
}

TEST_F(Faults, UninitialisedMemory) {
  EXPECT_TRUE(
      mentions(run("ld.global.b32 %r0, [%bt+4];"), {"uninitialised", "thread (63,0,0)", "offset 512"}));
  EXPECT_TRUE(mentions(run("ld.shared.b32 %r0, [s+8];\nadd.s32 %r1, %r0, 1;\nst.global.b32 [%at], %r1;"),
                       {"uninitialised", "PTX line 4", "PTX line 2 read", "offset 8 of s"}));
  EXPECT_TRUE(
      mentions(run(".local .b32 l; st.local.b16 [l], 0; ld.local.b32 %r0, [l]; st.global.b32 [%at], %r0;"),
               {"uninitialised", "local address"}));
}

TEST_F(Faults, SharedMemoryDoesNotOutliveItsBlock) {
  EXPECT_TRUE(mentions(run("setp.eq.s32 %p0, %block, 0; @%p0 st.shared.b32 [s], 1; @%p0 ret;"
                           "ld.shared.b32 %r0, [s]; st.global.b32 [%a], %r0;",
                           shape(2, 1)),
                       {"uninitialised", "block (1,0,0)"}));
}

TEST_F(Faults, UnsetRegisterThatMatters) {
  EXPECT_TRUE(
      mentions(run("mov.b32 %r1, %r0; st.global.b32 [%at], %r1;"), {"uninitialised", "register %r0"}));
  EXPECT_TRUE(mentions(run("ld.global.b32 %r0, [%d0];"), {"an address depends", "register %d0"}));
  EXPECT_TRUE(mentions(run("setp.eq.s32 %p0, %r3, 0; @%p0 ret;"), {"a condition depends", "register %r3"}));
  EXPECT_TRUE(mentions(run(kFirstThread + "selp.b32 %r0, 1, %r1, %p0; st.global.b32 [%at], %r0;"),
                       {"thread (1,0,0)", "register %r1"}));
}

TEST_F(Faults, UnsetRegisterThatIsDiscardedIsHarmless) {
  EXPECT_EQ(run("add.s32 %r1, %r0, 1; mov.pred %p0, 1; selp.b32 %r2, 5, %r1, %p0; st.global.b32 [%at], %r2;"),
            "");
  EXPECT_EQ(run("mov.pred %p0, 0; and.pred %p1, %p0, %p2; @%p1 trap;"), "");
  EXPECT_EQ(run("mov.pred %p0, 1; or.pred %p1, %p2, %p0; @!%p1 trap;"), "");
}

TEST_F(Faults, HalvesOfARegisterAreDefinedApart) {
  // Each leaves %r0 with only its low half defined.
  for (const std::string half :
       {"mov.b16 %h0, 1; mov.b32 %r0, {%h0, %h1};", "cvt.rn.bf16x2.f32 %r0, %r1, 1.0;",
        "prmt.b32 %r0, %t, %r1, 0x5410;", "shl.b32 %r2, %r1, 16; or.b32 %r0, %r2, %t;",
        "and.b32 %r0, %r1, 0xffff0000;", "st.shared.b16 [%r7], 1; ld.shared.b32 %r0, [%r7];"}) {
    const std::string moved =
        kShared + half +
        "shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; st.shared.b32 [%r7], %r0; ld.shared.b32 %r0, [%r7];"
        "fma.rn.bf16x2 %r0, %r0, %r0, %r0; mov.b32 {%h2, %h3}, %r0;";
    EXPECT_EQ(run(moved + "st.global.b16 [%at], %h2; st.global.b16 [%at+2], %r0;"), "") << half;
    EXPECT_TRUE(mentions(run(moved + "st.global.b16 [%at], %h3;"), {"uninitialised"})) << half;
    EXPECT_TRUE(mentions(run(moved + "st.global.b32 [%at], %r0;"), {"uninitialised"})) << half;
  }
}

TEST_F(Faults, PaddingInAProductSpoilsOnlyItsRowOrColumn) {
  // Lane 21 lacks one register, which lies in row 13 of A or in column 5 of B.
  const auto product = [&](const std::string& a1, const std::string& b0, const std::string& store) {
    return run(
        "setp.ne.s32 %p0, %t, 21; @%p0 mov.b32 %r4, 0; mov.b32 %r5, 0;"
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%r0, %r1, %r2, %r3}, {%r5, " +
            a1 + ", %r5, %r5}, {" + b0 + ", %r5}, {%r5, %r5, %r5, %r5};" +
            "shr.u32 %r6, %t, 2; setp.eq.s32 %p1, %r6, 5; and.b32 %r6, %t, 3; setp.eq.s32 %p2, %r6, 2;" +
            store,
        shape(1, 32));
  };
  EXPECT_EQ(product("%r4", "%r5", "st.b32 [%at], %r0; st.b32 [%at], %r1; @!%p1 st.b32 [%at], %r2;"), "");
  EXPECT_TRUE(mentions(product("%r4", "%r5", "st.b32 [%at], %r3;"), {"thread (20,0,0)", "register %r4"}));
  EXPECT_EQ(product("%r5", "%r4", "st.b32 [%at], %r0; st.b32 [%at], %r2; @!%p2 st.b32 [%at], %r1;"), "");
  EXPECT_TRUE(mentions(product("%r5", "%r4", "st.b32 [%at], %r3;"), {"thread (2,0,0)", "register %r4"}));
}

TEST_F(Faults, PaddingInAMatrixLoad) {
  // Only the rows 0 to 6 are written.
  const auto load = [&](const std::string& suffix, const std::string& store) {
    return run(
        "mov.u32 %r1, dynamic; mad.lo.s32 %r1, %t, 16, %r1; setp.lt.u32 %p0, %t, 7;"
        "@%p0 st.shared.v2.b64 [%r1], {0, 0}; bar.sync 0; ldmatrix.sync.aligned.m8n8.x1.shared.b16" +
            suffix + " {%r0}, [%r1];" + store,
        shape(1, 32, 128));
  };
  EXPECT_TRUE(mentions(load("", "st.b16 [%at], %r0;"), {"thread (28,0,0)", "offset 112 of dynamic"}));
  EXPECT_EQ(load(".trans", "st.b16 [%at], %r0;"), "");
  EXPECT_TRUE(mentions(load(".trans", "st.b32 [%at], %r0;"), {"uninitialised", "thread (3,0,0)"}));
}

TEST_F(Faults, MatrixInstructionsNeedTheWholeWarp) {
  EXPECT_TRUE(
      mentions(run(kFirstThread + "@%p0 ret; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [dynamic];"),
               {"divergence", "lane 0 takes no part"}));
}

TEST_F(Faults, BadAsyncCopies) {
  const auto copy = [&](const std::string& operands) {
    return run("cp.async.cg.shared.global " + operands + ";", shape(1, 1, 32), "r:20 r:260");
  };
  EXPECT_EQ(copy("[dynamic], [%a+16], 16, 4"), "");
  EXPECT_TRUE(mentions(copy("[dynamic], [%a+16], 16, 5"), {"out of bounds", "reads 5 bytes"}));
  EXPECT_TRUE(mentions(copy("[dynamic+32], [%a], 16, 0"), {"out of bounds", "writes 16 bytes"}));
  EXPECT_TRUE(mentions(copy("[dynamic], [%a+4], 16, 4"), {"misaligned", "global"}));
  EXPECT_TRUE(mentions(copy("[dynamic+8], [%a], 16"), {"misaligned", "shared"}));
  EXPECT_TRUE(mentions(copy("[dynamic], [%a], 16, 17"), {"a source size of 17"}));
  EXPECT_TRUE(mentions(copy("[dynamic], [%b+256], 16, 4"), {"nothing has written"}));
  EXPECT_TRUE(mentions(copy("[dynamic], [%a], 8"), {"unsupported PTX"}));
}

TEST_F(Faults, SharedRaces) {
  const std::string write = kShared + "st.shared.b32 [%r7], %t;";
  const std::string read = "ld.shared.b32 %r0, [%r6];";
  EXPECT_TRUE(
      mentions(run(write + read), {"race", "thread (0,0,0)", "offset 4 of s", "thread (1,0,0) wrote"}));
  EXPECT_EQ(run(write + "bar.sync 0;" + read, shape(3, 64)), "");
  EXPECT_TRUE(mentions(run(write + "bar.sync 0;" + read + write), {"race", "thread (1,0,0) read"}));
  EXPECT_TRUE(mentions(run("st.shared.b32 [s], 0;"), {"race", "wrote"}));
}

TEST_F(Faults, WriteRacesWithAnyOfSeveralReaders) {
  for (const std::string writer : {"0", "63"}) {
    EXPECT_TRUE(mentions(
        run("ld.global.b32 %r0, [%a]; setp.eq.s32 %p0, %t, " + writer + "; @%p0 st.global.b32 [%a], 1;"),
        {"race", " read with no barrier"}));
  }
}

TEST_F(Faults, WarpBarrierOrdersOnlyItsWarp) {
  const std::string write = kShared + "st.shared.b32 [%r7], %t; bar.warp.sync -1;";
  EXPECT_EQ(run(write + "ld.shared.b32 %r0, [%r6];"), "");
  EXPECT_TRUE(mentions(run(write + "ld.shared.b32 %r0, [s];"), {"race", "thread (32,0,0)"}));
}

TEST_F(Faults, BlocksAreNeverOrdered) {
  EXPECT_TRUE(
      mentions(run("bar.sync 0; st.global.b32 [%at], 1; bar.sync 0;", shape(2, 4)),
               {"race", "block (1,0,0), thread (0,0,0), PTX", "which block (0,0,0), thread (0,0,0) wrote"}));
  EXPECT_TRUE(mentions(
      run("ld.global.b32 %r0, [%a]; bar.sync 0; setp.eq.s32 %p0, %block, 2; @%p0 st.global.b32 [%a], 1;",
          shape(3, 1)),
      {"race", "which block (0,0,0), thread (0,0,0) read"}));
}

TEST_F(Faults, BarriersAndLaunchesOrderGlobalMemory) {
  EXPECT_EQ(run("st.global.b32 [%at], 1; bar.sync 0; ld.global.b32 %r0, [%a];"), "");
  EXPECT_EQ(run("ld.global.b32 %r0, [%a+4];", shape(2, 64)), "");
}

TEST_F(Faults, RacesAreFoundByTheByte) {
  const std::string own_byte = "cvt.u64.u32 %d0, %t; add.s64 %d0, %d0, %a; st.global.b8 [%d0], 1;";
  EXPECT_EQ(run(own_byte), "");
  EXPECT_TRUE(
      mentions(run(own_byte + kFirstThread + "@%p0 ld.global.b32 %r0, [%a];"), {"race", "(1,0,0) wrote"}));
  EXPECT_TRUE(
      mentions(run(kFirstThread + "@%p0 st.global.b32 [%a], 0;" + own_byte), {"race", "(0,0,0) wrote"}));
}

TEST_F(Faults, ArgumentsThatShareMemory) {
  alias_arguments();
  EXPECT_EQ(run("ld.global.nc.b32 %r0, [%at]; st.global.b32 [%bt], %r0;", shape(1, 64), "r:256 w:256"), "");
  EXPECT_TRUE(mentions(
      run("ld.global.b32 %r0, [%at+4]; st.global.b32 [%bt], %r0;", shape(1, 8), "r:256 w:256"), {"race"}));
  EXPECT_TRUE(
      mentions(run("st.global.b32 [%bt], 1; ld.global.nc.b32 %r0, [%at];", shape(1, 8), "r:256 w:256"),
               {"race", "non-coherent"}));
}

TEST_F(Faults, AtomicsRaceOnlyWithPlainAccesses) {
  EXPECT_EQ(run("red.global.add.u32 [%a], 1;", shape(2, 64)), "");
  EXPECT_TRUE(mentions(run("red.global.add.u32 [%a], 1; ld.global.b32 %r0, [%a];"), {"race"}));
}

TEST_F(Faults, DivergentBarriers) {
  EXPECT_TRUE(mentions(run(kFirstThread + "@%p0 bar.sync 0;"), {"divergence", "thread (1,0,0) has exited"}));
  const std::string split = "setp.lt.u32 %p0, %t, 32; @%p0 bra OTHER;\n";
  EXPECT_TRUE(mentions(run(split + "bar.sync 0; ret;\nOTHER: bar.sync 0;"),
                       {"divergence", "PTX line 4", "thread (32,0,0) waits at another, at PTX line 3"}));
  EXPECT_EQ(run(split + "barrier.sync 0; ret; OTHER: barrier.sync 0;"), "");
}

TEST_F(Faults, DivergentShuffles) {
  EXPECT_TRUE(mentions(run(kFirstThread + "@!%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, -1; bar.sync 0;"),
                       {"divergence", "waits for block (0,0,0), thread (0,0,0)"}));
  EXPECT_TRUE(
      mentions(run("shfl.sync.bfly.b32 %r0, %t, 1, 31, 0xffff;"), {"thread (16,0,0)", "own member mask"}));
  EXPECT_TRUE(mentions(
      run(kFirstThread + "@%p0 ret; shfl.sync.bfly.b32 %r0, %t, 1, 31, -1; st.global.b32 [%at], %r0;"),
      {"uninitialised", "thread (1,0,0)", "lane 0, which took no part"}));
}

TEST_F(Faults, Traps) {
  EXPECT_TRUE(mentions(run("trap;"), {"trap", "PTX line 2"}));
  EXPECT_TRUE(mentions(run("div.u32 %r0, 1, %t;"), {"by zero", "thread (0,0,0)"}));
}

}  // namespace
}  // namespace gradplan::simulator
