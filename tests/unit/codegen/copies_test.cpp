// Plants faults in a plan that keeps state and an activation on the host.

#include <gmock/gmock.h>

#include <algorithm>

#include "plan/memory_use.h"
#include "plan/plan_file.h"
#include "plan/validate.h"
#include "tests/unit/codegen/differential.h"

namespace gradplan::test {
namespace {

using namespace plan;
using testing::HasSubstr;

constexpr const char* kModel = R"(gpir 1
state parameter @w: f32[1024,1024] = constant(1.0)
func @step(%x: f32[1024,1024]) {
  %w = read {state = "w"} : f32[1024,1024]
  %a = dot %x, %w {equation = "ik,kj->ij"}
  %b = dot %a, %x {equation = "ki,kj->ij"}
  %c = dot %b, %x {equation = "ki,kj->ij"}
  %d = dot %c, %x {equation = "ki,kj->ij"}
  %e = dot %d, %d {equation = "ki,kj->ij"}
  %f = dot %e, %c {equation = "ki,kj->ij"}
  %g = dot %f, %b {equation = "ki,kj->ij"}
  %next = dot %g, %a {equation = "ki,kj->ij"}
  write %next {state = "w"}
}
)";

class Copies : public testing::Test {
 protected:
  static const Plan& compiled() {
    const CompileOptions options{
        .target = "cuda",
        .host_state = {"w"},
        .costs = {{"host_slowdown", 0}, {"parked_bytes", 1e9}, {"recompute_share", 3}}};
    static const Plan plan = driver::Compiler(options).generate(fused_module(kModel, options));
    return plan;
  }

  std::string fault() const { return find_fault(plan_).value_or(""); }

  Launch& first_copy(bool is_to_host) {
    return *std::ranges::find(variant_.launches, Launch::Action(Copy{is_to_host}), &Launch::action);
  }

  Plan plan_ = compiled();
  Variant& variant_ = plan_.entries[0].variants[0];
};

TEST_F(Copies, HaveStreamsOfTheirOwnAndSurviveTheFile) {
  EXPECT_EQ(fault(), "");
  EXPECT_EQ(memory_use(plan_).host_state, 4 << 20);
  EXPECT_GE(plan_.host_arena_bytes, 8 << 20);
  for (const Launch& launch : variant_.launches) {
    for (const bool is_to_host : {false, true})
      EXPECT_EQ(launch.stream == first_copy(is_to_host).stream,
                launch.action == Launch::Action(Copy{is_to_host}));
  }
  EXPECT_TRUE(deserialize(serialize(plan_)) == plan_);
}

TEST_F(Copies, MustWaitForWhatTheyCopy) {
  first_copy(true).waits.clear();
  EXPECT_THAT(fault(), HasSubstr("without waiting for"));
}

TEST_F(Copies, MustGoTheWayThatTheySay) {
  first_copy(false).action = Copy{true};
  EXPECT_THAT(fault(), HasSubstr("which is not from the device to the host"));
}

TEST_F(Copies, AloneMayTouchTheHost) {
  first_copy(false).action = KernelCall{0};
  EXPECT_THAT(fault(), HasSubstr("which is on the host"));
}

TEST_F(Copies, MayNotShareHostMemory) {
  for (Buffer& buffer : variant_.buffers) buffer.offset = buffer.space == Space::host ? 0 : buffer.offset;
  EXPECT_THAT(fault(), HasSubstr("of the host arena"));
}

}  // namespace
}  // namespace gradplan::test
