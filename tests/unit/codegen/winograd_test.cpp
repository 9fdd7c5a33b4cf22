// Winograd convolutions and their gradients, forced on, against the interpreter.

#include <gtest/gtest.h>

#include "tests/unit/codegen/cases.h"

namespace gradplan::test {
namespace {

using namespace ir;

const std::vector<Case> kConvolutions{
    {"whole_tiles", [](Program& p) { p.convolution({2, 8, 8, 8}, {32, 8, 3, 3}, {{1, 1}, {1, 1}, {1, 1}}); }},
    {"ragged_tiles",
     [](Program& p) { p.convolution({3, 5, 7, 10}, {9, 5, 3, 3}, {{1, 1}, {1, 1}, {1, 1}}); }},
    {"two_panels", [](Program& p) { p.convolution({1, 3, 5, 6}, {128, 3, 3, 3}, {{1, 1}, {1, 1}, {1, 1}}); }},
    {"no_padding", [](Program& p) { p.convolution({1, 32, 6, 9}, {3, 32, 3, 3}, {{1, 1}, {1, 1}, {0, 0}}); }},
    {"groups", [](Program& p) { p.convolution({1, 12, 8, 4}, {9, 4, 3, 3}, {{1, 1}, {1, 1}, {1, 2}, 3}); }},
    {"five_taps", [](Program& p) { p.convolution({2, 3, 6, 7}, {4, 3, 5, 5}, {{1, 1}, {1, 1}, {2, 2}}); }},
    {"volume",
     [](Program& p) { p.convolution({2, 3, 4, 6, 7}, {5, 3, 3, 3, 3}, {{1, 1, 1}, {1, 1, 1}, {1, 1, 1}}); }},
    {"volume_with_even_depth",
     [](Program& p) { p.convolution({1, 4, 5, 5, 8}, {2, 4, 2, 3, 3}, {{1, 1, 1}, {1, 1, 1}, {2, 0, 1}}); }},
    {"volume_in_slabs",
     [](Program& p) { p.convolution({2, 4, 12, 5, 9}, {3, 4, 3, 3, 3}, {{1, 1, 1}, {1, 1, 1}, {1, 1, 1}}); }},
    {"flat_kernel_on_a_volume",
     [](Program& p) { p.convolution({3, 4, 2, 6, 5}, {3, 4, 1, 3, 3}, {{1, 1, 1}, {1, 1, 1}, {0, 1, 1}}); }},
    {"stride_of_two",
     [](Program& p) { p.convolution({2, 8, 8, 12}, {6, 8, 4, 4}, {{2, 2}, {1, 1}, {1, 1}}); }},
    {"stride_that_leaves_a_tap_over",
     [](Program& p) { p.convolution({2, 3, 9, 8}, {4, 3, 3, 3}, {{2, 2}, {1, 1}, {1, 1}}); }}};

class Winograd : public testing::TestWithParam<Case> {};

TEST_P(Winograd, MatchesTheDirectConvolution) {
  const std::string text = GetParam().text();
  const Reference reference = run_reference(text, 0);
  for (CompileOptions target : runnable_targets()) {
    if (target.target != "cpu") continue;
    target = with_every_rewrite(target);
    EXPECT_NE(driver::Compiler(target)
                  .listing(fused_module(text, target), codegen::Listing::kernels)
                  .find("kernel mix"),
              std::string::npos);
    expect_matches(text, reference, target);
  }
}

INSTANTIATE_TEST_SUITE_P(, Winograd, testing::ValuesIn(kConvolutions), testing::PrintToStringParamName());

}  // namespace
}  // namespace gradplan::test
