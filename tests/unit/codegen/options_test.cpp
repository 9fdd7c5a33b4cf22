#include "driver/options.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "driver/targets.h"

namespace gradplan::driver {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Options, ComeFromJson) {
  const CompileOptions options = parse_options(R"({
    "arch": "sm_90", "memory_budget": 9007199254740993, "streams": 2, "trace_nan": true, "check_finite": false,
    "convolution_precision": "tf32", "precision": "bf16", "state_layouts": {"w": [1, 0]}})");
  EXPECT_EQ(target_name(options), "cuda");
  EXPECT_EQ(options.memory_budget, 9007199254740993);
  EXPECT_EQ(options.streams, 2);
  EXPECT_TRUE(options.trace_nan);
  EXPECT_FALSE(options.check_finite);
  EXPECT_EQ(options.precision.products, Precision::bf16);
  EXPECT_EQ(options.precision.convolutions, Precision::tf32);
  EXPECT_THAT(options.state_layouts.at("w"), testing::ElementsAre(1, 0));
}

TEST(Options, AreChecked) {
  EXPECT_THAT([] { parse_options(R"({"streams": 0})"); },
              ThrowsMessage<UserError>(HasSubstr("from 1 to 64")));
  EXPECT_THAT([] { parse_options(R"({"stream": 1})"); }, ThrowsMessage<UserError>(HasSubstr("'stream'")));
}

TEST(Options, CostsReplaceTheTargetsOwn) {
  EXPECT_EQ(make_target(parse_options(R"({"costs": {"min_band_rows": 3}})"))->traits().min_band_rows, 3);
  EXPECT_THAT([] { make_target({.target = "cpu", .costs = {{"multiprocessors", 1}}}); },
              ThrowsMessage<UserError>(HasSubstr("no cost trait 'multiprocessors'")));
}

}  // namespace
}  // namespace gradplan::driver
