#include <sys/wait.h>

#include <cstdio>

#include "tests/simulator/machine.h"

namespace gradplan::simulator {
namespace {

struct Outcome {
  int status = 0;
  std::string output;
};

/// Runs tools/simulate. In `arguments`, $CARELESS is a program that swallows every error.
Outcome simulate(const std::string& arguments, const std::string& build = BUILD_DIRECTORY) {
  setenv("GRADPLAN_BUILD_DIR", build.c_str(), 1);
  setenv("SIMULATE", SIMULATE, 1);
  setenv("CARELESS", CARELESS_PROGRAM, 1);
  // NOLINTNEXTLINE(bugprone-command-processor): the shell is what users run the script from.
  FILE* pipe = popen(("\"$SIMULATE\" " + arguments + " 2>&1").c_str(), "r");
  Outcome outcome;
  for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe)) outcome.output += static_cast<char>(c);
  const int status = pclose(pipe);
  outcome.status = WEXITSTATUS(status);
  return outcome;
}

TEST(Simulate, PassesOnTheCommandsStatusAndOutput) {
  EXPECT_EQ(simulate(R"("$CARELESS" 'ret;')").status, 0);
  const Outcome outcome = simulate("sh -c 'echo hello; exit 7'");
  EXPECT_EQ(outcome.status, 7);
  EXPECT_EQ(outcome.output, "hello\n");
}

TEST(Simulate, FailsOnAFaultThatAChildSwallowedAndNeverWaitedFor) {
  const Outcome outcome = simulate(R"(sh -c '"$CARELESS" "trap;" 2>/dev/null; true')");
  EXPECT_EQ(outcome.status, 99);
  EXPECT_TRUE(mentions(outcome.output, {"trap: kernel 'k'"}));
}

TEST(Simulate, SaysWhatIsMissing) {
  const Outcome unbuilt = simulate("true", BUILD_DIRECTORY "/no such build");
  EXPECT_EQ(unbuilt.status, 1);
  EXPECT_TRUE(mentions(unbuilt.output, {"not built in", "no such build"}));
  const Outcome bare = simulate("");
  EXPECT_EQ(bare.status, 2);
  EXPECT_TRUE(mentions(bare.output, {"tools/simulate COMMAND"}));
}

}  // namespace
}  // namespace gradplan::simulator
