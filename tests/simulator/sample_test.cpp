#include <cmath>

#include "simulator/sample/choice.h"
#include "simulator/sample/counters.h"
#include "simulator/sample/loops.h"
#include "simulator/sample/sparse_launch.h"
#include "tests/simulator/machine.h"

namespace gradplan::simulator {
namespace {

/// A kernel whose arguments have 2^32 floats each.
std::string large_kernel(const std::string& body) {
  return kernel_with(body, ".extern .shared .align 16 .b8 s[];") +
         "// gradplan.arguments k r:17179869184 w:17179869184\n";
}

/// Copies one element for each thread, widening its 32-bit index as `type` says.
std::string large_copy(const std::string& type) {
  return large_kernel(
      fmt::format("mad.lo.s32 %r0, %block, 256, %t; mul.wide.{} %d0, %r0, 4; add.s64 %d1, %a, %d0;"
                  "ld.global.f32 %r1, [%d1]; add.s64 %d1, %b, %d0; st.global.f32 [%d1], %r1;",
                  type));
}

TEST(SparseLaunch, RunsChosenBlocksOfHugeArguments) {
  constexpr uint64_t kLast = 0xffffffff;
  SparseDevice device(large_copy("u32"));
  SparseLaunch launch(device, "k", shape(1 << 24, 256));
  launch.set(0, kLast, 1.5F);
  EXPECT_TRUE(launch.run({0, launch.blocks() - 1}).empty());
  EXPECT_EQ(launch.get<float>(1, kLast), 1.5F);
  EXPECT_EQ(launch.get<float>(1, kLast - 255), 0);
  EXPECT_TRUE(std::isnan(launch.get<float>(1, kLast - 256)));
  EXPECT_THROW(launch.get<float>(1, kLast + 1), Fault);
  EXPECT_THROW(launch.run({launch.blocks()}), Fault);
}

TEST(SparseLaunch, CatchesAnIndexThatOverflows) {
  SparseDevice device(large_copy("s32"));
  SparseLaunch launch(device, "k", shape(1 << 24, 256));
  EXPECT_NO_THROW(launch.run({(1 << 23) - 1}));
  try {
    launch.run({1 << 23});
    ADD_FAILURE() << "no fault";
  } catch (const Fault& fault) {
    EXPECT_TRUE(mentions(fault.what(), {"block (8388608,0,0)", "offset -8589934592 of argument 0"}));
  }
}

TEST(SparseLaunch, AbandonsALongBlock) {
  SparseDevice device(large_kernel("setp.eq.s32 %p0, %block, 1; AGAIN: bar.sync 0; @%p0 bra AGAIN;"));
  SparseLaunch launch(device, "k", shape(3, 64));
  Counters counters(launch.kernel());
  EXPECT_EQ(launch.run({0, 1, 2}, 1000, &counters), std::vector<uint64_t>{1});
  EXPECT_NEAR(counters.total().executions, 1000, 50);
}

TEST(ChooseBlocks, FindsBothEndsOfEachJob) {
  SparseDevice device(
      large_kernel("setp.lt.u32 %p0, %block, 700; @%p0 ret; setp.lt.u32 %p0, %block, 703; @%p0 ret;"));
  SparseLaunch launch(device, "k", shape(100000, 32));
  EXPECT_EQ(choose_blocks(launch, 0, 0), (std::vector<uint64_t>{0, 699, 700, 702, 703, 99999}));
  EXPECT_EQ(choose_blocks(launch, 3, 0).size(), 9U);
  SparseLaunch single(device, "k", shape(1, 32));
  EXPECT_EQ(choose_blocks(single, 3, 0), std::vector<uint64_t>{0});
}

TEST(Counters, SectorsByRequestAndByBlock) {
  // Two strided loads share their sectors, and all threads read one more word.
  SparseDevice device(large_kernel(
      "mad.wide.u32 %d0, %t, 8, %a; ld.global.b32 %r0, [%d0]; ld.global.b32 %r0, [%d0+4];"
      "ld.global.b32 %r0, [%a+4096]; mad.wide.u32 %d1, %block, 512, %bt; st.global.b32 [%d1+4], %r0;"));
  SparseLaunch launch(device, "k", shape(2, 64));
  Counters counters(launch.kernel());
  launch.run({0, 1}, kNoInstructionLimit, &counters);
  EXPECT_EQ(counters.total().reads, (Traffic{4 * 3 * 128, 4 * (256 + 4), 4 * (512 + 32)}));
  EXPECT_EQ(counters.block_reads(), (Traffic{4 * 3 * 128, 2 * (512 + 4), 2 * (512 + 32)}));
  EXPECT_EQ(counters.total().writes, (Traffic{512, 512, 4 * 160}));
  EXPECT_EQ(counters.block_writes(), (Traffic{512, 512, 2 * 288}));
}

/// For a warp whose lane i has the address `stride * (i >> shift)` in %r7.
Wavefronts wavefronts(const std::string& code, int stride, int shift = 0) {
  SparseDevice device(large_kernel(fmt::format(
      "mov.u32 %r7, s; shr.u32 %r6, %t, {}; mad.lo.s32 %r7, %r6, {}, %r7; {}", shift, stride, code)));
  SparseLaunch launch(device, "k", shape(1, 32, 8192));
  Counters counters(launch.kernel());
  launch.run({0}, kNoInstructionLimit, &counters);
  return counters.total().shared;
}

TEST(Counters, BankConflicts) {
  const std::string word = "ld.shared.b32 %r0, [%r7];";
  EXPECT_EQ(wavefronts(word, 0), (Wavefronts{1, 1}));
  EXPECT_EQ(wavefronts(word, 8), (Wavefronts{2, 1}));
  EXPECT_EQ(wavefronts(word, 128), (Wavefronts{32, 1}));
  EXPECT_EQ(wavefronts(word, 132), (Wavefronts{1, 1}));
  EXPECT_EQ(wavefronts("st.shared.b16 [%r7], 0;", 2), (Wavefronts{1, 1}));
  EXPECT_EQ(wavefronts("ld.shared.b64 %d0, [%r7];", 8), (Wavefronts{2, 2}));
  EXPECT_EQ(wavefronts("ld.shared.b64 %d0, [%r7];", 8, 1), (Wavefronts{1, 1}));

  const std::string vector = "ld.shared.v2.b64 {%d0, %d1}, [%r7];";
  EXPECT_EQ(wavefronts(vector, 16), (Wavefronts{4, 4}));
  EXPECT_EQ(wavefronts(vector, 32), (Wavefronts{8, 4}));
  EXPECT_EQ(wavefronts(vector, 16, 1), (Wavefronts{2, 2}));
  EXPECT_EQ(wavefronts(vector, 128, 3), (Wavefronts{4, 2}));

  const std::string matrices = "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r0, %r1}, [%r7];";
  EXPECT_EQ(wavefronts(matrices, 128), (Wavefronts{16, 2}));
  EXPECT_EQ(wavefronts(matrices, 144), (Wavefronts{2, 2}));
  EXPECT_EQ(wavefronts("cp.async.cg.shared.global [%r7], [%a], 16; cp.async.wait_all;", 64),
            (Wavefronts{16, 4}));
}

TEST(Loops, FollowControlAndNotTheText) {
  const SparseDevice device(
      large_kernel("bra OUTER;\n"
                   "LATCH: @%p0 bra END;\n"
                   "OUTER: mov.b32 %r0, 0;\n"
                   "INNER: @%p1 bra INNER;\n"
                   "bra LATCH;\n"
                   "END: ret;"));
  const Kernel& kernel = *device.module.find_kernel("k");
  const std::vector<LoopPosition> positions = find_loops(kernel);
  std::string found;
  for (size_t pc = 0; pc < positions.size(); ++pc) {
    if (kernel.instructions[pc].line > 1)
      found += std::to_string(positions[pc].depth) + (positions[pc].is_inner ? "i " : " ");
  }
  EXPECT_EQ(found, "0 1 1 2i 1 0 ");
}

}  // namespace
}  // namespace gradplan::simulator
