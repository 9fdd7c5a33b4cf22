#include <cstring>
#include <nlohmann/json.hpp>

#include "plan/memory_use.h"
#include "plan/peak.h"
#include "plan/plan_file.h"
#include "plan/report/report.h"
#include "plan/validate.h"
#include "support/hash.h"
#include "tests/unit/runtime/hand_made.h"

namespace gradplan::test {
namespace {

using namespace plan;
using Bytes = std::vector<std::byte>;

constexpr size_t kChecksumOffset = 8;
constexpr size_t kVersionOffset = 16;

Variant& first_variant(Plan& plan) { return plan.entries[0].variants[0]; }

/// Uses every field, each with a value of its own.
Plan full_plan() {
  Plan plan = counting_plan();
  plan.state.push_back(
      {{"w", {DType::bf16, {2, 3}}, StateRole::buffer, {Initializer::Kind::normal, 1.5, 2.5}},
       {1, 2},
       SharedBytes::from(Bytes(12, std::byte{7}))});
  Variant& variant = first_variant(plan);
  variant.launches[1].recomputed_flops = 1;
  variant.launches[1].waits = {0};
  variant.buffers.push_back({.name = "matrices",
                             .bytes = 512,
                             .first = 2,
                             .last = 4,
                             .type = {DType::f32, {128}},
                             .is_carried = true});
  variant.buffers.back().offset = 320;
  plan.arena_bytes = 832;
  variant.launches[2].arguments.push_back({7, Access::write});
  variant.launches.push_back(
      {.action =
           TunedCall{{{2, {0, 1, 2}}, {1, {1, 2}}},
                     LibraryRoute{LibraryProduct{2, 3, 4, 5, {1, 15, 5, 1}, {2, 21, 1, 5}, {64, 12, 4, 1}},
                                  {0, 1, 2},
                                  KernelStep{3, {2}},
                                  false},
                     {1, 0},
                     5,
                     2},
       .arguments = {{7}, {7}, {7, Access::write}},
       .stream = 1,
       .waits = {2}});
  complete_arguments(variant);
  variant.launches[4].arguments[0].begin = 4;
  variant.inputs.push_back({"rows", {DType::i64, {}}, {}});
  variant.ranges = {{1, 1, 2}};
  variant.varying_axes = {{Space::input, 0, 0, (Formula::size(0) * 3 + 1) / 3}};
  plan.pins = {{UINT64_MAX, "tiling 1"}};
  return plan;
}

TunedCall& tuned_call(Plan& full) { return std::get<TunedCall>(first_variant(full).launches[4].action); }

LibraryRoute& route(Plan& full) { return tuned_call(full).library.value(); }

/// Puts one in the place of the product.
LibraryConvolution& convolution(Plan& full) {
  route(full).arguments.push_back(2);
  return route(full).operation.emplace<LibraryConvolution>(
      LibraryConvolution{LibraryConvolution::Result::weight,
                         {4, {1, 2, 4, 3}, {24, 1, 6, 2}},
                         {64, {3, 2, 2, 2}, {8, 1, 4, 2}},
                         {32, {1, 3, 3, 2}, {18, 1, 6, 3}},
                         {2, 1},
                         {1, 2},
                         {1, 0},
                         {2, 1},
                         true});
}

TEST(PlanFile, RoundTripsAConvolution) {
  Plan plan = full_plan();
  convolution(plan);
  EXPECT_TRUE(deserialize(serialize(plan)) == plan);
}

TEST(PlanFile, RoundTripsEveryField) {
  const Plan plan = full_plan();
  EXPECT_TRUE(deserialize(serialize(plan)) == plan);
  EXPECT_EQ(serialize(deserialize(serialize(plan))), serialize(plan));
}

TEST(PlanFile, ReadsFromAnyAddress) {
  Bytes bytes = serialize(full_plan());
  bytes.insert(bytes.begin(), std::byte{});
  EXPECT_TRUE(deserialize(std::span(bytes).subspan(1)) == full_plan());
}

TEST(PlanFile, SaveReplacesTheFileAndLeavesNoOther) {
  const TemporaryFolder folder;
  const std::string path = folder.write("a.gplan", "old");
  save(full_plan(), path);
  EXPECT_TRUE(load(path) == full_plan());
  EXPECT_EQ(folder.list(), std::vector<std::string>{"a.gplan"});
}

TEST(PlanFile, RefusesEveryTruncation) {
  const Bytes bytes = serialize(full_plan());
  for (size_t size = 1; size < bytes.size(); ++size) {
    ASSERT_TRUE(mentions(error_of([&] { deserialize(std::span(bytes).first(size)); }), "is truncated"))
        << size;
  }
}

TEST(PlanFile, RefusesEveryBitFlip) {
  Bytes bytes = serialize(full_plan());
  for (size_t bit = 0; bit < bytes.size() * 8; ++bit) {
    bytes[bit / 8] ^= std::byte{1} << (bit % 8);
    ASSERT_THROW(deserialize(bytes), UserError) << bit;
    bytes[bit / 8] ^= std::byte{1} << (bit % 8);
  }
}

TEST(PlanFile, DamageBehindAGoodChecksumIsRefusedOrHarmless) {
  const Bytes original = serialize(full_plan());
  int refused = 0;
  for (size_t place = kVersionOffset; place < original.size(); ++place) {
    Bytes bytes = original;
    bytes[place] ^= std::byte{0xc1};
    const uint64_t checksum = hash_bytes(std::span(bytes).subspan(kVersionOffset));
    std::memcpy(&bytes[kChecksumOffset], &checksum, sizeof checksum);
    try {
      EXPECT_FALSE(report_text(deserialize(bytes)).empty());
    } catch (const UserError& error) {
      EXPECT_FALSE(mentions(error.what(), "checksum"));
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
}

TEST(PlanFile, NamesWhatElseAFileIs) {
  const TemporaryFolder folder;
  Bytes newer = serialize(full_plan());
  newer[kVersionOffset] = std::byte{3};
  EXPECT_TRUE(mentions(error_of([&] { deserialize(newer); }), "format version 3"));
  EXPECT_TRUE(
      mentions(error_of([&] { load(folder.write("m.json", "{}")); }), "m.json' is not a gradplan plan"));
  EXPECT_TRUE(mentions(error_of([&] { load(folder.write("empty", "")); }), "is empty"));
  EXPECT_TRUE(mentions(error_of([&] { load(folder.path() + "/none"); }), "No such file"));
  EXPECT_TRUE(mentions(error_of([&] { load(folder.path()); }), "Is a directory"));
}

TEST(Validation, NamesEachFault) {
  const std::vector<std::pair<std::string, void (*)(Plan&)>> faults{
      {"no entry", [](Plan& p) { p.entries.clear(); }},
      {"entry count: the name is used twice", [](Plan& p) { p.entries[1].name = "count"; }},
      {"state counts: 0 strides for 1 axes", [](Plan& p) { p.state[0].strides.clear(); }},
      {"state counts: a stride", [](Plan& p) { p.state[0].strides[0] = INT64_MAX; }},
      {"state counts: the dtype", [](Plan& p) { p.state[0].variable.type.dtype = DType{99}; }},
      {"must be a scalar", [](Plan& p) { p.state[0].variable.role = StateRole::hyperparameter; }},
      {"kernel check: the code offset", [](Plan& p) { p.kernels[0].code_offset = std::ssize(p.code); }},
      {"kernel check: the tile count", [](Plan& p) { p.kernels[0].tiles = 0; }},
      {"buffer label: the size", [](Plan& p) { ++first_variant(p).buffers[0].bytes; }},
      {"buffer counts: the slot", [](Plan& p) { first_variant(p).buffers[2].slot = 3; }},
      {"buffer half: the size", [](Plan& p) { p.constants.pop_back(); }},
      {"buffer step: the size", [](Plan& p) { p.arena_bytes = 259; }},
      {"misaligned", [](Plan& p) { first_variant(p).buffers[6].offset = 32; }},
      {"launch 3: it uses step outside", [](Plan& p) { first_variant(p).buffers[6].last = 2; }},
      {"launch 0: the kernel", [](Plan& p) { first_variant(p).launches[0].action = KernelCall{4}; }},
      {"launch 4: the kernel", [](Plan& p) { tuned_call(p).kernels[1].kernel = 4; }},
      {"a size's range", [](Plan& p) { first_variant(p).ranges[0].input = 0; }},
      {"an axis that varies", [](Plan& p) { first_variant(p).varying_axes[0].axis = 2; }},
      {"an axis that varies", [](Plan& p) { first_variant(p).varying_axes[0].length = Formula::size(1); }},
      {"no kernel to fall back on", [](Plan& p) { tuned_call(p).kernels.clear(); }},
      {"launch 4: an argument", [](Plan& p) { route(p).finish = {0, {3}}; }},
      {"the library's argument", [](Plan& p) { route(p).arguments.pop_back(); }},
      {"convolution operand 2: a stride", [](Plan& p) { convolution(p).weight.offset = 105; }},
      {"output has the wrong size", [](Plan& p) { convolution(p).padding_after[1] = 0; }},
      {"launch 0: a buffer", [](Plan& p) { first_variant(p).launches[0].arguments[0].buffer = -1; }},
      {"read-only label", [](Plan& p) { first_variant(p).launches[0].arguments[0].access = Access::write; }},
      {"the status after the commit point", [](Plan& p) { first_variant(p).commit_point = 0; }},
      {"another buffer has its slot", [](Plan& p) { first_variant(p).buffers[5].slot = 0; }},
      {"counts before the commit point", [](Plan& p) { first_variant(p).commit_point = 4; }},
      {"product operand 2: a stride",
       [](Plan& p) { std::get<LibraryProduct>(route(p).operation).c.offset = 105; }},
      {"variant 1: its inputs differ", [](Plan& p) { p.entries[0].variants.emplace_back(); }},
  };
  EXPECT_EQ(find_fault(full_plan()), std::nullopt);
  for (const auto& [message, plant] : faults) {
    Plan plan = full_plan();
    plant(plan);
    EXPECT_TRUE(mentions(error_of<InternalError>([&] { serialize(plan); }), message));
  }
}

TEST(Report, CountsEveryKindOfMemory) {
  const int64_t on_any_target = (20 + 4) + (24 + 4) + 8 + 512;  // State, slots, constants, arena.
  EXPECT_EQ(peak_bytes(counting_plan()), on_any_target + 3 * 64);
  EXPECT_EQ(peak_bytes(counting_plan_without_code(Target::cuda)), on_any_target + 24);  // The next batch.
}

TEST(Report, JsonDescribesThePlan) {
  using Json = nlohmann::json;
  const Json report = Json::parse(report_json(counting_plan()));
  EXPECT_EQ(report["target"], "cpu");
  EXPECT_EQ(report["peak_bytes"], peak_bytes(counting_plan()));
  EXPECT_EQ(report["state_bytes"], 24);
  EXPECT_EQ(report["arena_bytes"], 512);
  EXPECT_EQ(report["hyperparameters"], Json::parse(R"({"lr": 2})"));
  EXPECT_EQ(report["state"][0],
            Json::parse(R"({"name": "counts", "dtype": "f32", "shape": [5], "role": "parameter"})"));
  Json count = report["entries"]["count"];
  EXPECT_EQ(count["variants"].size(), 1);
  count.erase("variants");
  EXPECT_EQ(count["launches"].size(), 4);
  EXPECT_EQ(count["launches"][0], Json::parse(R"(
    {"name": "check", "kind": "kernel", "tiles": 1, "runs": 1, "flops": 0, "moved_bytes": 48,
     "tilings": 1, "library": null, "passed_bytes": 0, "module": ""})"));
  count.erase("launches");
  EXPECT_EQ(count, Json::parse(R"({
    "inputs": [{"name": "label", "dtype": "i32", "shape": [2, 3]}],
    "outputs": [{"name": "total", "dtype": "f32", "shape": []}],
    "sizes": {"batch": 2}, "ranges": {}, "trains": true,
    "live_bytes": 4, "flops": 15, "recomputed_flops": 0, "kernels": 4, "streams": 1,
    "buffers": [{"name": "step", "offset": 256, "bytes": 4, "first": 2, "last": 3, "source": "model.json:7",
                 "module": ""}],
    "copied_bytes": 0, "estimated_shares": {"copying": 0.0, "exchanging": 0.0, "recomputing": 0.0},
    "peak_launch": 2, "peak_by_line": [{"source": "model.json:7", "bytes": 4, "buffers": 1}],
    "recomputed_by_line": [], "collectives": 0, "sent_bytes": 0, "moved_bytes": 176, "waits": 0,
    "exchanges": [], "pauses": []})"));
  EXPECT_EQ(report["entries"]["idle"]["trains"], false);
}

/// Four launches of 100 operations, the middle two in a loop of three trips. The peak is at launch 1.
Plan plan_to_explain() {
  Plan plan = counting_plan();
  Variant& variant = first_variant(plan);
  const auto buffer = [](const char* name, int64_t floats, int64_t first, int64_t last, int line) {
    return Buffer{.name = name,
                  .bytes = 4 * floats,
                  .first = first,
                  .last = last,
                  .origin = {"m.py", line, name},
                  .type = {DType::f32, {floats}}};
  };
  variant.buffers = {buffer("a", 64, 0, 1, 1),
                     buffer("b", 96, 1, 2, 1),
                     buffer("c", 128, 1, 1, 2),
                     buffer("late", 160, 3, 3, 3),
                     {.name = "w", .space = Space::state, .bytes = 400, .type = {DType::f32, {100}}}};
  variant.live_bytes = 4 * (64 + 96 + 128);
  variant.launches.assign(4, {.flops = 100, .origin = {"m.py", 1}});
  variant.launches[0].recomputed_flops = 10;
  variant.launches[2].recomputed_flops = 30;
  variant.launches[3] = {
      .action = KernelCall{3}, .flops = 100, .origin = {"m.py", 2}, .recomputed_flops = 60};
  variant.loops = {{1, 3, 3}};
  return plan;
}

TEST(Report, GroupsThePeakAndTheRecomputationByLine) {
  EXPECT_TRUE(mentions(report_text(plan_to_explain()),
                       "  at the peak, in launch 1 (m.py:1), the arena holds\n"
                       "        640 B   55.6%  m.py:1  b: f32[96] and 1 more\n"
                       "        512 B   44.4%  m.py:2  c: f32[128]\n"
                       "  recomputed operations, and their part of the step\n"
                       "          100   12.5%  m.py:1  check and 1 more\n"
                       "           60    7.5%  m.py:2  tally\n"));
  EXPECT_EQ(nlohmann::json::parse(report_json(plan_to_explain()))["entries"]["count"]["recomputed_by_line"],
            nlohmann::json::parse(R"([{"source": "m.py:1", "flops": 100, "launches": 2},
                                      {"source": "m.py:2", "flops": 60, "launches": 1}])"));
}

TEST(Report, ListsTheLargestTensorsAtThePeak) {
  EXPECT_EQ(largest_at_peak(plan_to_explain(), 3),
            "\n      512 B  c: f32[128] from m.py:2: node 'c'"
            "\n      400 B  w: f32[100]"
            "\n      384 B  b: f32[96] from m.py:1: node 'b'");
}

TEST(Report, NamesStayTextInJson) {
  Plan plan = counting_plan();
  plan.entries[1].name = "\"\n\xff";
  EXPECT_TRUE(nlohmann::json::parse(report_json(plan))["entries"].contains("\"\n\xef\xbf\xbd"));
}

TEST(Report, TextSummarisesThePlan) {
  const std::string text = report_text(counting_plan());
  for (const char* part :
       {"peak memory: 764 B", "entry count batch=2", "label: i32[2,3]", "4 kernels", "lr = 2"}) {
    EXPECT_TRUE(mentions(text, part));
  }
}

}  // namespace
}  // namespace gradplan::test
