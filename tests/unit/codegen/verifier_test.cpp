// Plants faults in compiled plans.

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "codegen/cuda/machine.h"
#include "codegen/cuda/schedule.h"
#include "codegen/kernel/lower.h"
#include "codegen/kernel/overwrite_operands.h"
#include "codegen/memory_plan.h"
#include "plan/plan_file.h"
#include "plan/tables.h"
#include "plan/validate.h"
#include "plan/verify.h"
#include "support/hash.h"
#include "tests/unit/codegen/differential.h"

namespace gradplan::test {
namespace {

using namespace plan;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

/// Large products keep each named value in a launch and a buffer of its own.
constexpr const char* kModel = R"(gpir 1
state parameter @w: f32[1024,1024] = constant(1.0)
func @step(%x: f32[1024,1024], %rows: f32[3,1024,1024], %seed: f32[1024,1024]) {
  %w = read {state = "w"} : f32[1024,1024]
  %a = dot %x, %w {equation = "ik,kj->ij"}
  %b = dot %a, %x {equation = "ki,kj->ij"}
  %c = dot %x, %x {equation = "ki,kj->ij"}
  %last, %stack = scan %b, %rows {trips = 3, carried = 1, reverse = 0} {
    %sum = argument : f32[1024,1024]
    %row = argument : f32[1024,1024]
    %p = dot %c, %sum {equation = "ki,kj->ij"}
    %q = dot %p, %row {equation = "ki,kj->ij"}
    %r = dot %q, %q {equation = "ki,kj->ij"}
    yield %r, %q
  }
  %y = dot %stack, %last {equation = "tki,kj->tij"}
  %dw = grad %b, %seed, %w {outputs = 1}
  %next = sub %w, %dw
  write %next {state = "w"}
  return %y
}
)";

class Verifier : public testing::Test {
 protected:
  static const Plan& compiled() {
    const CompileOptions options{.target = "cuda", .streams = 1};
    static const Plan plan = driver::Compiler(options).generate(fused_module(kModel, options));
    return plan;
  }

  std::string fault() const { return find_fault(plan_).value_or(""); }

  int64_t number_of(const std::string& name) const {
    const auto found = std::ranges::find(variant_.buffers, name, &Buffer::name);
    if (found == variant_.buffers.end()) throw std::logic_error("no buffer " + name);
    return found - variant_.buffers.begin();
  }
  Buffer& buffer(const std::string& name) { return variant_.buffers[number_of(name)]; }

  /// The buffer's first use, as a reader or else as a writer.
  std::pair<int64_t, Argument*> use(const std::string& name, bool reads) {
    for (Launch& launch : variant_.launches) {
      for (Argument& argument : launch.arguments) {
        if (argument.buffer == number_of(name) && (argument.access == Access::read) == reads)
          return {&launch - variant_.launches.data(), &argument};
      }
    }
    throw std::logic_error("no such use of " + name);
  }
  Argument& read_of(const std::string& name) { return *use(name, true).second; }
  Argument& write_of(const std::string& name) { return *use(name, false).second; }

  /// Gives every arena buffer bytes of its own for the whole step, so that one fault can be planted alone.
  void spread_out() {
    plan_.arena_bytes = 0;
    for (Buffer& each : variant_.buffers) {
      if (each.space != Space::arena) continue;
      each.offset = plan_.arena_bytes;
      each.first = 0;
      each.last = std::ssize(variant_.launches) - 1;
      plan_.arena_bytes += int64_t{16} << 20;
    }
    ASSERT_EQ(fault(), "");
  }

  bool conflict(const Launch& one, const Launch& other) const {
    for (const Argument& a : one.arguments) {
      for (const Argument& b : other.arguments) {
        const Buffer& x = variant_.buffers[a.buffer];
        const Buffer& y = variant_.buffers[b.buffer];
        const bool share =
            a.buffer == b.buffer || (x.space == Space::arena && y.space == Space::arena &&
                                     x.offset < y.offset + y.bytes && y.offset < x.offset + x.bytes);
        if (share && (a.access != Access::read || b.access != Access::read)) return true;
      }
    }
    return false;
  }

  /// The definition, applied to every pair.
  bool has_race() const {
    const std::vector<Launch>& launches = variant_.launches;
    std::vector follows(launches.size(), std::vector<bool>(launches.size()));
    for (size_t late = 0; late < launches.size(); ++late) {
      for (size_t early = late; early-- > 0;) {
        bool ordered = launches[early].stream == launches[late].stream ||
                       std::ranges::count(launches[late].waits, early) > 0;
        for (size_t between = early + 1; between < late; ++between)
          ordered = ordered || (follows[late][between] && follows[between][early]);
        if (!ordered && conflict(launches[early], launches[late])) return true;
        follows[late][early] = ordered;
      }
    }
    return false;
  }

  Plan plan_ = compiled();
  Variant& variant_ = plan_.entries[0].variants[0];
};

TEST_F(Verifier, FindsAnOverlap) {
  spread_out();
  buffer("last").offset = buffer("a").offset + 256;
  EXPECT_THAT(fault(), ContainsRegex("launch . \\(test.gpir:6\\) writes 'last' \\(test.gpir:.\\) over 'a' "
                                     "\\(test.gpir:5\\) at arena byte 256, which launch . .* still needs$"));
}

TEST_F(Verifier, RunsOnEverySaveAndLoad) {
  std::vector<std::byte> file = serialize(plan_);
  buffer("last").offset = buffer("a").offset;
  EXPECT_THROW(serialize(plan_), InternalError);
  // The places of the tables and the checksum are those in docs/plan-format.md.
  std::ranges::copy(encode_tables(plan_), file.begin() + 56);
  const uint64_t checksum = hash_bytes(std::span(file).subspan(16));
  std::ranges::copy(std::as_bytes(std::span(&checksum, 1)), file.begin() + 8);
  EXPECT_THAT([&] { deserialize(file); }, testing::ThrowsMessage<UserError>(HasSubstr("over 'a'")));
}

TEST_F(Verifier, FindsAnOverlapOfEveryTwoBuffersThatLiveTogetherAndNoOther) {
  const std::vector<Buffer> lives = variant_.buffers;
  spread_out();
  for (size_t i = 0; i < lives.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      if (lives[i].space != Space::arena || lives[j].space != Space::arena) continue;
      const int64_t own = std::exchange(variant_.buffers[i].offset, variant_.buffers[j].offset);
      EXPECT_EQ(!fault().empty(), lives[i].first <= lives[j].last && lives[j].first <= lives[i].last)
          << lives[i].name << " and " << lives[j].name << ": " << fault();
      variant_.buffers[i].offset = own;
    }
  }
}

TEST_F(Verifier, FindsAValueThatOnlyALaterTripWouldMiss) {
  spread_out();
  ASSERT_LT(use("c", true).first, use("q", false).first);
  buffer("q").offset = buffer("c").offset;
  EXPECT_THAT(fault(), AllOf(HasSubstr("writes 'q' (test.gpir:12) over 'c' (test.gpir:7)"),
                             HasSubstr("after another trip of a loop")));
}

TEST_F(Verifier, FindsAStackThatALaterTripOverwrites) {
  spread_out();
  buffer("p").offset = buffer("stack").offset;
  EXPECT_THAT(fault(), HasSubstr("writes 'p' (test.gpir:11) over 'stack'"));
}

TEST_F(Verifier, FindsAReadBeforeTheWrite) {
  spread_out();
  std::swap(variant_.launches[use("a", false).first], variant_.launches[use("a", true).first]);
  EXPECT_THAT(fault(), HasSubstr("(test.gpir:6) reads 'a' (test.gpir:5) before its byte 0 is written"));
}

TEST_F(Verifier, FindsAReadOfBytesThatAWriteLeftOut) {
  write_of("a").end = 1000;
  EXPECT_THAT(fault(), HasSubstr("reads 'a' (test.gpir:5) before its byte 1000 is written"));
}

TEST_F(Verifier, FindsARecomputationFromAnUpdatedWeight) {
  spread_out();
  variant_.launches.push_back(variant_.launches[use("a", false).first]);
  for (Buffer& each : variant_.buffers) ++each.last;
  EXPECT_THAT(fault(),
              ContainsRegex("test.gpir:5\\) reads 'w' .* too late: launch .* has replaced the value meant"));
}

TEST_F(Verifier, FindsALateReaderOfWhatAMapHasOverwritten) {
  const ir::Module module = fused_module(R"(gpir 1
func @step(%x: f32[1024,1024]) {
  %a = dot %x, %x {equation = "ik,kj->ij"}
  %b = dot %x, %x {equation = "ki,kj->ij"}
  %z = dot %a, %b {equation = "ki,kj->ij"}
  %c = pow %a, %b
  %y = dot %c, %z {equation = "ki,kj->ij"}
  return %y
}
)",
                                         {.target = "cuda"});
  codegen::Program program;
  std::vector<std::byte> constants;
  codegen::cuda::schedule(
      program, codegen::lower_to_stages({}, *module.functions[0], program, constants, codegen::cuda::kTraits),
      {});
  codegen::overwrite_operands(program);
  ASSERT_EQ(program.kernels.size(), 5U);
  std::swap(program.kernels[2], program.kernels[3]);
  codegen::plan_memory(program, [](const codegen::Kernel&) { return 0; }, 256);
  EXPECT_THAT([&] { verify(program.variant); },
              testing::ThrowsMessage<UserError>(ContainsRegex("test.gpir:5\\) reads '[ab]' .* too late")));
}

TEST_F(Verifier, FindsAReadAheadOfTheUpdateThatItMeans) {
  read_of("w").version = 1;
  EXPECT_THAT(fault(), HasSubstr("too early: it means version 1, and finds version 0"));
}

TEST_F(Verifier, FindsALoopThatOverwritesWhatItsNextTripNeeds) {
  read_of("c").access = Access::read_write;
  EXPECT_THAT(fault(), HasSubstr("reads 'c' (test.gpir:7) on every trip of a loop, but launch"));
}

TEST_F(Verifier, FindsAnAccessOutOfBounds) {
  ASSERT_EQ(read_of("a").end, buffer("a").bytes);
  read_of("a").end += 4;
  EXPECT_THAT(fault(),
              HasSubstr("reads 'a' (test.gpir:5) out of bounds: bytes 0 up to 4194308 of its 4194304"));
  write_of("a").begin = -4;
  EXPECT_THAT(fault(), HasSubstr("writes 'a' (test.gpir:5) out of bounds: bytes -4 up to"));
}

TEST_F(Verifier, FindsAResultThatIsNotWritten) {
  variant_.checks.push_back({"label", {}, 1});
  variant_.buffers.push_back({.space = Space::status, .bytes = sizeof(Status)});
  EXPECT_THAT(fault(), HasSubstr("no launch writes byte 0 of the status"));
  write_of("y").end -= 4;
  EXPECT_THAT(fault(), HasSubstr("no launch writes byte 12582908 of the output 'y'"));
}

TEST_F(Verifier, FindsAMissingWait) {
  spread_out();
  const int64_t writer = use("c", false).first;
  variant_.launches[writer].stream = 1;
  EXPECT_THAT(fault(), ContainsRegex("test.gpir:11\\) on stream 0 reads 'c' .* without waiting for launch . "
                                     "\\(test.gpir:7\\) on stream 1, which writes it"));
  variant_.launches[use("c", true).first].waits = {writer};
  EXPECT_EQ(fault(), "");
}

TEST_F(Verifier, AgreesWithTheDefinitionOfARace) {
  std::mt19937 random(1);
  int races = 0;
  int races_for_bytes = 0;
  constexpr int kTrials = 400;
  for (int trial = 0; trial < kTrials; ++trial) {
    for (Launch& launch : variant_.launches) {
      launch.stream = static_cast<int64_t>(random() % 3);
      launch.waits.clear();
      for (int64_t early = 0; early < &launch - variant_.launches.data(); ++early) {
        if (conflict(variant_.launches[early], launch) && random() % 12 != 0) launch.waits.push_back(early);
      }
    }
    ASSERT_EQ(!fault().empty(), has_race()) << fault();
    races += has_race();
    races_for_bytes += fault().ends_with("in the same bytes");
  }
  EXPECT_GT(races_for_bytes, 0);
  EXPECT_LT(races_for_bytes, races);
  EXPECT_LT(races, kTrials);
}

}  // namespace
}  // namespace gradplan::test
