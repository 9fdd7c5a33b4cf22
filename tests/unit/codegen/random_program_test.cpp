// Random programs, compiled with random options and compared with the interpreter. What fails is shrunk.
//
// GRADPLAN_TEST_PROGRAMS sets how many there are, and GRADPLAN_TEST_SEED the first one's seed.
// GRADPLAN_TEST_TARGET, if it is `cpu` or `cuda`, leaves the other out.

#include "tests/unit/codegen/random_program.h"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "ir/attention.h"
#include "ir/collectives.h"
#include "ir/host_memory.h"
#include "ir/mix.h"
#include "ir/non_finite.h"
#include "ir/regions.h"
#include "ir/text/text.h"
#include "support/random.h"
#include "tests/unit/codegen/differential.h"
#include "tests/unit/codegen/shrink.h"
#include "tests/unit/codegen/varying_program.h"

namespace gradplan::test {
namespace {

using namespace ir;
using testing::HasSubstr;

constexpr uint64_t kDefaultPrograms = 200;
constexpr unsigned kHangSeconds = 1200;

std::string setting(const char* name, const std::string& otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? text : otherwise;
}

/// A family that costs as much as several ordinary programs gets fewer.
std::vector<uint64_t> seeds(uint64_t cost) {
  const uint64_t programs = std::stoull(setting("GRADPLAN_TEST_PROGRAMS", std::to_string(kDefaultPrograms)));
  std::vector<uint64_t> list((programs + cost - 1) / cost);
  std::iota(list.begin(), list.end(), std::stoull(setting("GRADPLAN_TEST_SEED", "0")));
  return list;
}

/// Runs `find` in a child process, so that a crash or a hang is one more finding, and can be shrunk.
std::string isolated(const std::function<std::string()>& find) {
  std::array<int, 2> ends{};
  internal_check(pipe(ends.data()) == 0, "cannot make a pipe");
  const pid_t child = fork();
  internal_check(child >= 0, "cannot fork");
  if (child == 0) {
    alarm(kHangSeconds);
    std::string found;
    try {
      found = find();
    } catch (const std::exception& error) {
      found = error.what();
    }
    _exit(::write(ends[1], found.data(), found.size()) == std::ssize(found) ? 0 : 1);
  }
  close(ends[1]);
  std::string found;
  std::array<char, 4096> chunk{};
  for (ssize_t count = 0; (count = ::read(ends[0], chunk.data(), chunk.size())) > 0;)
    found.append(chunk.data(), count);
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  if (WIFSIGNALED(status)) return fmt::format("the process ended with: {}", strsignal(WTERMSIG(status)));
  return status == 0 ? found : fmt::format("the process exited with {}", WEXITSTATUS(status));
}

/// One way to compile a program.
struct Trial {
  CompileOptions options;
  /// The budget's place, in thirds, between the smallest that compiles and what the plan takes without one.
  std::optional<int64_t> budget_thirds;
};

std::string to_string(const Trial& trial) {
  const CompileOptions& options = trial.options;
  return fmt::format("--arch {} --streams {}{}{}{}{}", options.arch, options.streams,
                     options.check_finite ? " --check-finite" : "", options.trace_nan ? " --trace-nan" : "",
                     has_every_rewrite(options) ? ", with every rewrite" : "",
                     trial.budget_thirds ? fmt::format(", with the smallest budget and {}/3 of the rest",
                                                       *trial.budget_thirds)
                                         : "");
}

/// Each target on a random number of streams, and one of them again with other options.
std::vector<Trial> trials_for(uint64_t seed) {
  Random random(seed, "options");
  const auto any_streams = [&] { return std::array{1, 2, 3, 4, 4, 8}.at(random.below(6)); };
  const std::string wanted = setting("GRADPLAN_TEST_TARGET", "");
  std::vector<Trial> trials;
  for (const CompileOptions& target : runnable_targets()) {
    if (wanted.empty() || wanted == target.target)
      trials.emplace_back(target).options.streams = any_streams();
  }
  internal_check(!trials.empty(), "the target '{}' cannot be run here", wanted);
  Trial varied = trials[random.below(trials.size())];
  varied.options.streams = any_streams();
  varied.options.check_finite = random.below(4) == 0;
  varied.options.trace_nan = random.below(12) == 0;
  if (random.below(5) == 0) {
    varied.options = with_every_rewrite(varied.options);
  } else {
    varied.budget_thirds = random.below(3);
  }
  trials.push_back(varied);
  return trials;
}

Reference reference_for(const std::string& text, uint64_t seed) {
  Reference reference = run_reference(text, seed);
  reference.ill_conditioned = find_ill_conditioned(text, reference);
  return reference;
}

std::string find_difference(const std::string& text, const Reference& reference, Trial trial) {
  return isolated([&] {
    if (trial.budget_thirds) {
      const auto [smallest, ample] = budget_range(text, trial.options);
      trial.options.memory_budget = smallest + (ample - smallest) * *trial.budget_thirds / 3;
    }
    return find_difference(text, reference, trial.options);
  });
}

/// Shrinking can take an op out of its domain, where the checks for NaN would be right to fail.
bool is_finite(const Reference& reference) {
  return std::ranges::all_of(reference.outcome.tensors, [](const auto& entry) {
    return std::ranges::all_of(entry.second.elements, [](Scalar x) { return std::isfinite(x.real); });
  });
}

using Finder = std::function<std::string(const std::string& text, const Reference&)>;

/// The shrunk program, and what `find` finds in it.
std::string shrunk_report(const std::string& text, uint64_t seed, const Finder& find) {
  const std::string small = shrink(text, [&](const std::string& candidate) {
    const Reference reference = reference_for(candidate, seed);
    return is_finite(reference) && !find(candidate, reference).empty();
  });
  return fmt::format("{}\n{}", find(small, reference_for(small, seed)), small);
}

void compare_programs(Family family, uint64_t cost) {
  size_t tensors = 0;
  size_t ill_conditioned = 0;
  size_t plans = 0;
  for (const uint64_t seed : seeds(cost)) {
    SCOPED_TRACE(fmt::format("GRADPLAN_TEST_SEED={}", seed));
    const std::string text = random_program(seed, family);
    const Reference reference = reference_for(text, seed);
    for (const Trial& trial : trials_for(seed)) {
      const Finder find = [&](const auto& each, const auto& its) {
        return find_difference(each, its, trial);
      };
      ++plans;
      const std::string difference = find(text, reference);
      if (difference.empty()) continue;
      ADD_FAILURE() << to_string(trial) << ": " << difference
                    << "\nShrunk: " << shrunk_report(text, seed, find);
      break;
    }
    tensors += reference.outcome.tensors.size();
    ill_conditioned += reference.ill_conditioned.size();
  }
  fmt::print("Compared {} of {} tensors of {} programs, in {} plans\n", tensors - ill_conditioned, tensors,
             seeds(cost).size(), plans);
  EXPECT_LE(ill_conditioned, 5 + tensors / 20) << "too many are ill-conditioned";
}

TEST(RandomPrograms, MatchTheInterpreter) { compare_programs(Family::ordinary, 1); }
TEST(RandomPrograms, MatchWithPauses) { compare_programs(Family::pauses, 2); }
TEST(RandomPrograms, MatchAroundLargeContractions) { compare_programs(Family::large_contraction, 25); }
TEST(RandomPrograms, MatchThroughConvolutions) { compare_programs(Family::convolutions, 10); }

// The new value goes to the host before loops, after which the old one is fetched again.
TEST(HostState, KeepsItsOldValueUntilTheLastFetch) {
  const std::string text = R"(gpir 2
state parameter @s: f32[33,3,6,1] = constant(0.0)
func @step(%w: f32[2,3,3,3], %next: f32[33,3,6,1], %seed: f32[33,3,6,1]) {
  %s = read {state = "s"} : f32[33,3,6,1]
  %0 = reduce_sum %s {axes = [1]} : f32[33,6,1]
  %1 = broadcast %0 {axes = [0,2,3]} : f32[33,3,6,1]
  %2 = mul %s, %1 : f32[33,3,6,1]
  %3 = conv %2, %w {stride = [2,2], dilation = [1,1], padding = [-1,1], groups = 1, winograd = 0} : f32[33,2,1,1]
  %4 = grad %3, %3, %s {outputs = 1} : f32[33,3,6,1]
  write %next {state = "s"}
  %5 = sin %4 : f32[33,3,6,1]
  %6 = grad %5, %seed, %s {outputs = 1} : f32[33,3,6,1]
  return %4 as "first", %6 as "second"
})";
  const Reference reference = reference_for(text, 0);
  for (const int64_t thirds : {0, 1, 2})
    EXPECT_EQ(find_difference(text, reference, Trial{runnable_targets().back(), thirds}), "") << thirds;
}

TEST(RandomPrograms, MatchWhenTheirAxesArePadded) {
  size_t refused = 0;
  size_t tensors = 0;
  size_t ill_conditioned = 0;
  for (const uint64_t seed : seeds(2)) {
    const VaryingProgram program(seed);
    if (program.padded().empty()) {
      ++refused;
      continue;
    }
    const Reference reference = program.padded(reference_for(program.exact(), seed));
    for (Trial trial : trials_for(seed)) {
      trial.options.trace_nan = false;  // it would find the padding's, and so it takes exact shapes
      EXPECT_EQ(find_difference(program.padded(), reference, trial), "")
          << "GRADPLAN_TEST_SEED=" << seed << " " << to_string(trial) << "\n"
          << program.exact();
    }
    tensors += reference.outcome.tensors.size();
    ill_conditioned += reference.ill_conditioned.size();
  }
  fmt::print("Compared {} of {} tensors of {} padded programs. {} more were refused\n",
             tensors - ill_conditioned, tensors, seeds(2).size() - refused, refused);
  EXPECT_LE(refused, 1 + seeds(2).size() / 20);
  EXPECT_LE(ill_conditioned, 5 + tensors / 10) << "too many are ill-conditioned";
}

// Rounded operands move every kink, so no value is compared. The verifier and the simulator still judge.
TEST(RandomPrograms, RunOnTensorCoresWithNoFault) {
  CompileOptions options = runnable_targets().back();
  if (options.target != "cuda") GTEST_SKIP() << "the simulator is not built";
  for (const uint64_t seed : seeds(5)) {
    options.precision = seed % 3 == 0 ? Precision::tf32 : Precision::bf16;
    const Trial trial{seed % 2 == 0 ? with_every_rewrite(options) : options};
    const std::string text = random_program(seed, Family::ordinary);
    Reference reference = run_reference(text, seed);
    for (const auto& entry : reference.outcome.tensors) reference.ill_conditioned.insert(entry.first);
    EXPECT_EQ(find_difference(text, reference, trial), "") << "GRADPLAN_TEST_SEED=" << seed << "\n" << text;
  }
}

TEST(RandomPrograms, CompileOrAreRefusedWhenHuge) {
  const auto find = [](const std::string& text) {
    return isolated([&] { return try_every_target(text).fault; });
  };
  for (const uint64_t seed : seeds(5)) {
    const std::string text = random_program(seed, Family::huge);
    EXPECT_EQ(find(text), "") << "GRADPLAN_TEST_SEED=" << seed << "\nShrunk:\n"
                              << shrink(text, [&](const std::string& each) { return !find(each).empty(); });
  }
}

TEST(RandomPrograms, CanUseEveryOp) {
  // Only passes make these.
  std::set<const OpDef*> used{&kAttentionGrad, &kAttentionPart, &kCheckNonFinite, &kFused,    &kChunked,
                              &kForget,        &kMix,           &kReport,         &kWindowSum};
  used.insert({&kFromHost, &kGatherShards, &kScatterShards, &kToHost});
  // These need several replicas, which replicas_test runs.
  used.insert({&kAllGather, &kAllReduce, &kFromReplica, &kParameterGradient, &kReduceScatter, &kUnshared});
  for (uint64_t seed = 0; seed < 5 * kDefaultPrograms; ++seed) {
    const Module module = parse(random_program(seed, Family::pauses), "test.gpir");
    for (const Op* op : all_ops(module.functions.front()->body)) used.insert(op->def);
  }
  for (const OpDef* def : all_op_defs()) EXPECT_TRUE(used.contains(def)) << def->name;
}

/// The first long program in which `find` finds something, shrunk.
std::string shrunk_first_finding(const Finder& find) {
  for (uint64_t seed = 0; seed < kDefaultPrograms; ++seed) {
    const std::string text = random_program(seed, Family::ordinary);
    if (std::ranges::count(text, '\n') < 30 || text.find("= erf ") == std::string::npos) continue;
    if (!find(text, reference_for(text, seed)).empty()) return shrunk_report(text, seed, find);
  }
  return "";
}

TEST(Shrinking, LeavesOnlyTheOpThatIsMiscompiled) {
  const std::string report = shrunk_first_finding([](std::string text, const Reference& reference) {
    if (const size_t at = text.find("= erf "); at != std::string::npos) text.replace(at, 5, "= tanh");
    return find_difference(text, reference, Trial{runnable_targets()[0]});
  });
  EXPECT_THAT(report, testing::ContainsRegex(
                          "element 0 is .*\\{\n +%[a-z0-9]+ = erf %[a-z0-9]+ : f..\\[[1,]*\\]\n +return"));
}

TEST(Shrinking, SurvivesACrash) {
  const std::string report = shrunk_first_finding([](const std::string& text, const Reference&) {
    return isolated([&] {
      if (text.find("= erf ") != std::string::npos) std::raise(SIGKILL);
      return std::string();
    });
  });
  EXPECT_THAT(report, HasSubstr("ended with: Killed"));
  EXPECT_LE(std::ranges::count(report, '\n'), 8) << report;
}

}  // namespace
}  // namespace gradplan::test
