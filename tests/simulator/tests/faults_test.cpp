#include "tests/simulator/tests/machine.h"

namespace gradplan::simulator {
namespace {

/// Two neighbouring buffers of 256 bytes in one arena, then 256 bytes that nothing has written.
class Faults : public testing::Test {
 protected:
  void SetUp() override {
    arena_ = machine_.memory.allocate(768);
    machine_.memory.allocations().at(arena_).region.write(0, std::vector<std::byte>(512));
    second_ = arena_ + 256;
  }

  /// The fault's message, or nothing.
  std::string run(const std::string& body, const Launch& launch = shape(1, 64),
                  const std::string& ranges = "") {
    std::string text = kernel_with(body,
                                   ".shared .align 4 .b8 s[256]; .shared .align 4 .b8 next[256];"
                                   ".extern .shared .align 16 .b8 dynamic[]; .const .b32 c = 1;");
    if (!ranges.empty()) text += "// gradplan.arguments k " + ranges + "\n";
    try {
      machine_.run(text, "k", launch, {arena_, second_});
    } catch (const Fault& fault) {
      return fault.what();
    }
    return "";
  }

  void alias_arguments() { second_ = arena_; }

 private:
  Machine machine_;
  uint64_t arena_ = 0;
  uint64_t second_ = 0;
};

/// Puts the address of the thread's element of `s` in %r7, and that of its partner in the same warp in %r6.
const std::string kShared =
    "mov.u32 %r5, s; mad.lo.s32 %r7, %t, 4, %r5; xor.b32 %r6, %t, 1; mad.lo.s32 %r6, %r6, 4, %r5;";
const std::string kFirstThread = "setp.eq.s32 %p0, %t, 0;";

TEST_F(Faults, UnknownPtxIsRejectedEvenIfItNeverRuns) {
  EXPECT_TRUE(mentions(run("ret;\nfrobnicate.b32 %r0;"), {"unsupported PTX", "line 3", "frobnicate"}));
  EXPECT_TRUE(mentions(run("add.s32.wild %r0, 1, 2;"), {"suffix .wild"}));
  EXPECT_TRUE(mentions(run("add.s32 %r0, 1;"), {"too few operands"}));
  EXPECT_TRUE(mentions(run("add.s32 %r0, 1, 2, 3;"), {"too many operands"}));
  EXPECT_TRUE(mentions(run("mov.b32 %r8, 1;"), {"unknown name '%r8'"}));
  EXPECT_TRUE(mentions(run("add.f16 %h0, %h1, %h2;"), {"add.f16"}));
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
