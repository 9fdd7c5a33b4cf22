// What orders two accesses, besides a barrier for the whole block.

#include "tests/simulator/faults_fixture.h"

namespace gradplan::simulator {
namespace {

using Ordering = Faults;

const std::string kCopy = kShared + "cp.async.ca.shared.global [%r7], [%at], 4;";
const std::string kCommit = "cp.async.commit_group;";
const std::string kWriteOwn = "st.shared.b32 [%r7], 0;";
const std::string kReadOwn = "ld.shared.b32 %r0, [%r7];";
const std::string kReadPartner = "ld.shared.b32 %r0, [%r6];";
const std::string kInFlight = "nothing has waited for";

TEST_F(Ordering, CopiesLandAtTheirWait) {
  EXPECT_EQ(run(kCopy + kCommit + "cp.async.wait_group 0;" + kReadOwn, shape(2, 64)), "");
  EXPECT_EQ(run(kCopy + kCommit + kCommit + "cp.async.wait_group 1;" + kReadOwn), "");
  EXPECT_TRUE(mentions(run(kCopy + kCommit + "cp.async.wait_group 1;" + kReadOwn), {"race", kInFlight}));
  EXPECT_TRUE(mentions(run(kCopy + "cp.async.wait_group 0;" + kReadOwn), {kInFlight}));
  EXPECT_TRUE(mentions(run(kCopy + kCommit + "bar.sync 0;" + kReadPartner), {kInFlight}));
  EXPECT_TRUE(mentions(run(kCopy + kWriteOwn), {kInFlight}));
  EXPECT_TRUE(mentions(run(kCopy + kCopy), {kInFlight}));
}

TEST_F(Ordering, EachLaneHasItsOwnGroups) {
  EXPECT_TRUE(
      mentions(run(kCopy + "setp.ne.s32 %p0, %t, 5; @%p0 " + kCommit + "cp.async.wait_group 0;" + kReadOwn),
               {"thread (5,0,0)", kInFlight}));
}

TEST_F(Ordering, OtherThreadsNeedABarrierAfterTheWaitAndBeforeTheCopy) {
  EXPECT_EQ(run(kCopy + "cp.async.wait_all; bar.sync 0;" + kReadPartner), "");
  EXPECT_TRUE(mentions(run(kCopy + "bar.sync 0; cp.async.wait_all;" + kReadPartner), {"race", "wrote"}));
  EXPECT_TRUE(mentions(run(kShared + kReadPartner + kCopy), {"race", "thread (1,0,0) read"}));
}

TEST_F(Ordering, AccessesOfDifferentWidthsRace) {
  const std::string wide = "ld.shared.v2.b64 {%d0, %d1}, [dynamic+1024];";
  const std::string last = "setp.eq.s32 %p0, %t, 63;";
  EXPECT_EQ(run(wide + last + "@%p0 st.shared.b8 [dynamic+1040], 0;", shape(1, 64, 2048)), "");
  EXPECT_TRUE(mentions(run(wide + last + "@%p0 st.shared.b8 [dynamic+1039], 0;", shape(1, 64, 2048)),
                       {"race", " read"}));
  EXPECT_TRUE(mentions(run(kFirstThread + "@%p0 st.shared.b8 [dynamic+1039], 0;" + wide, shape(1, 64, 2048)),
                       {"race", "thread (0,0,0) wrote"}));
}

TEST_F(Ordering, WarpBarriersOrderWhatCameBefore) {
  const std::string sync = "bar.warp.sync -1;";
  EXPECT_EQ(run(kShared + kReadPartner + sync + kWriteOwn), "");
  EXPECT_TRUE(mentions(run(kShared + kReadPartner + sync + kReadPartner + kWriteOwn), {"race"}));
  const std::string halves =
      kShared + kWriteOwn +
      "setp.lt.u32 %p0, %t, 16; selp.b32 %r1, 0xffff, 0xffff0000, %p0; bar.warp.sync %r1;";
  EXPECT_EQ(run(halves + kReadPartner, shape(1, 32)), "");
  EXPECT_TRUE(mentions(run(halves + "ld.shared.b32 %r0, [s];", shape(1, 32)), {"race", "thread (16,0,0)"}));
}

TEST_F(Ordering, NamedBarriersOrderOnlyTheirWarps) {
  // Warps 0 and 1 meet at barrier 1, and warps 2 and 3 at barrier 2.
  const auto exchange = [&](int distance) {
    return run(fmt::format("mov.u32 %r5, dynamic; mad.lo.s32 %r7, %t, 4, %r5; st.shared.b32 [%r7], 0;"
                           "shr.u32 %r1, %t, 6; add.s32 %r1, %r1, 1; bar.sync %r1, 64;"
                           "xor.b32 %r6, %t, {}; mad.lo.s32 %r6, %r6, 4, %r5; ld.shared.b32 %r0, [%r6];",
                           distance),
               shape(2, 128, 512));
  };
  EXPECT_EQ(exchange(32), "");
  EXPECT_TRUE(mentions(exchange(64), {"race"}));
}

TEST_F(Ordering, ArrivingDoesNotWait) {
  const auto hand_over = [&](const std::string& first_warp, const std::string& second_warp) {
    return run(kShared + kWriteOwn + "setp.lt.u32 %p0, %t, 32; @%p0 bra FIRST;" + second_warp +
               "ret; FIRST:" + first_warp);
  };
  EXPECT_EQ(hand_over("bar.sync 1, 64; ld.shared.b32 %r0, [s+128];", "bar.arrive 1, 64;"), "");
  EXPECT_TRUE(mentions(hand_over("bar.sync 1, 64;", "bar.arrive 1, 64; ld.shared.b32 %r0, [s];"), {"race"}));
  EXPECT_TRUE(mentions(hand_over("bar.sync 1, 64;", "bar.arrive 2, 64;"), {"divergence", "only 32 arrive"}));
  EXPECT_TRUE(mentions(hand_over("bar.sync 1, 64;", "bar.sync 1, 96;"), {"divergence", "others count 64"}));
}

/// Each thread of three blocks stores a partial result in `a`, and thread 0 counts its block in `b`. The last
/// block to arrive reads another thread's results, and resets the count.
std::string last_block(const std::string& before_atomic, const std::string& atomic,
                       const std::string& after_atomic, const std::string& before_reading) {
  return kFirstThread +
         "mad.lo.s32 %r1, %block, 64, %t; cvt.u64.u32 %d1, %r1; add.s64 %d1, %d1, %a; st.b8 [%d1], 1;" +
         before_atomic + "@%p0 " + atomic + " %r2, [%b], 1;" + after_atomic +
         "@%p0 st.shared.b32 [s], %r2; bar.sync 0; ld.shared.b32 %r2, [s]; setp.ne.s32 %p1, %r2, 2; @%p1 "
         "ret;" +
         before_reading + "ld.b8 %h0, [%a+63]; ld.b8 %h0, [%a+70]; @%p0 st.b32 [%b], 0;";
}

const std::string kAdd = "atom.global.add.u32";
const std::string kFence = "membar.gl;";
const std::string kFirstFences = "@%p0 fence.acq_rel.gpu;";
const std::string kBarrier = "bar.sync 0;";

TEST_F(Ordering, FencesAndAnAtomicOrderBlocks) {
  EXPECT_EQ(run(last_block(kFence + kBarrier, kAdd, "", kFence), shape(3, 64)), "");
  EXPECT_EQ(run(last_block(kBarrier + kFirstFences, kAdd, kFirstFences, ""), shape(3, 64)), "");
  EXPECT_EQ(run(last_block(kBarrier, "atom.acq_rel.gpu.global.add.u32", "", ""), shape(3, 64)), "");
}

TEST_F(Ordering, EachMissingLinkBetweenBlocksIsARace) {
  for (const std::string& body : {
           last_block(kBarrier, kAdd, "", kFence),
           last_block(kFence + kBarrier, kAdd, "", ""),
           last_block(kFence, kAdd, "", kFence),
           last_block(kFirstFences + kBarrier, kAdd, "", kFence),
           last_block(kFence + kBarrier, kAdd, "", kFirstFences),
           last_block(kBarrier, kAdd, kFirstFences, kFence),
           last_block("membar.cta;" + kBarrier, kAdd, "", kFence),
           last_block(kBarrier, "atom.release.gpu.global.add.u32", "", ""),
       }) {
    EXPECT_TRUE(
        mentions(run(body, shape(3, 64)), {"race", "block (0,0,0), thread (63,0,0) wrote with no fences"}))
        << body;
    EXPECT_EQ(run("st.b32 [%b], 0;", shape(1, 1)), "");
  }
}

}  // namespace
}  // namespace gradplan::simulator
