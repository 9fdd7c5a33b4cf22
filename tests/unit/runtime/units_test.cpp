#include "support/units.h"

#include <gtest/gtest.h>

namespace gradplan {
namespace {

TEST(ParseBytes, ABareNumberIsBytes) {
  EXPECT_EQ(parse_bytes("0"), 0);
  EXPECT_EQ(parse_bytes("4096"), 4096);
  EXPECT_EQ(parse_bytes("12 B"), 12);
}

TEST(ParseBytes, OnlyKbAndItsLikeAreDecimal) {
  EXPECT_EQ(parse_bytes("2KB"), 2000);
  EXPECT_EQ(parse_bytes("1.5GB"), 1'500'000'000);
  EXPECT_EQ(parse_bytes("512 KiB"), 512 << 10);
  EXPECT_EQ(parse_bytes("0.5mib"), 512 << 10);
  EXPECT_EQ(parse_bytes("2G"), int64_t{2} << 30);
  EXPECT_EQ(parse_bytes("1TiB"), int64_t{1} << 40);
}

TEST(ParseBytes, ADecimalFractionLosesNoByte) {
  EXPECT_EQ(parse_bytes("1.001KB"), 1001);
  EXPECT_EQ(parse_bytes("4.1MB"), 4'100'000);
  EXPECT_EQ(parse_bytes("8.2GB"), 8'200'000'000);
}

TEST(ParseBytes, RefusesWhatIsNoSize) {
  for (const char* text : {"", "GiB", "-1", "1e3", "1.2.3", ".", "2 XB", "2GiBs", "2iB", "inf", "nan", "1 2",
                           "9223372036854775808", "9000000TiB"}) {
    EXPECT_EQ(parse_bytes(text), std::nullopt) << text;
  }
}

TEST(FormatQuantity, ASlowRateIsNotZero) {
  EXPECT_EQ(format_quantity(0.0421), "0.042");
  EXPECT_EQ(format_quantity(1.5), "1.50");
  EXPECT_EQ(format_quantity(0), "0");
  EXPECT_EQ(format_quantity(12), "12");
  EXPECT_EQ(format_quantity(12345), "12.3 k");
}

}  // namespace
}  // namespace gradplan
