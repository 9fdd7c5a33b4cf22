// Plans that stop for the host: what a caller sees, where the work goes, and planted faults.

#include "ir/pauses.h"

#include <gmock/gmock.h>

#include "ir/conditions.h"
#include "ir/indexing.h"
#include "ir/text/text.h"
#include "plan/tables.h"
#include "plan/validate.h"
#include "plan/verify.h"
#include "tests/unit/codegen/differential.h"
#include "tests/unit/codegen/host_run.h"

namespace gradplan::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// The second pause shows the very value that is written.
constexpr const char* kModel = R"(gpir 2
state parameter @w: f64[3] = constant(0.0)
state hyperparameter @rate: f64[] = constant(0.0)
func @step(%x: f64[3], %first: i64[2], %second: i64[2] after 1, %third: i64[2]) {
  %w = read {state = "w"} : f64[3]
  %rate = read {state = "rate", after = 1} : f64[]
  check %first {limit = 3, ignored = [], subject = "first"}
  %products = mul %w, %x
  %loss = reduce_sum %products {axes = [0]}
  pause %loss {name = "loss"}
  check %second {limit = 3, ignored = [], subject = "second"}
  %rates = broadcast %rate {axes = []} : f64[3]
  %change = mul %x, %rates
  %next = sub %w, %change
  pause %next {name = "next"}
  pause {name = "nothing"}
  check %third {limit = 3, ignored = [], subject = "third"}
  write %next {state = "w"}
  return %change
}
)";

std::shared_ptr<const plan::Plan> compiled(const std::string& text, const CompileOptions& options) {
  return std::make_shared<const plan::Plan>(driver::Compiler(options).compile(ir::parse(text, "test.gpir")));
}

class Pauses : public testing::TestWithParam<size_t> {
 protected:
  Pauses() {
    set("w", {1, 2, 3});
    set("x", {1, 10, 100});
    set("rate", {2});
  }

  void set(const std::string& name, const std::vector<double>& values) {
    run_.tensors[name] = io::HostTensor::from_values(run_.tensors.at(name).type, values);
  }
  std::vector<double> get(const std::string& name) const { return run_.tensors.at(name).values(); }

  /// The subject of the check that the call reports, if any.
  std::string failure(int from_pause, int to_pause) {
    try {
      run_.run(from_pause, to_pause);
    } catch (const runtime::DataError& error) {
      return plan_->entries[0].variants[0].checks.at(error.status().check - 1).subject;
    }
    return "";
  }

  std::shared_ptr<const plan::Plan> plan_ = compiled(kModel, runnable_targets()[GetParam()]);
  HostRun run_{kModel, plan_};
};

TEST_P(Pauses, ShowEachValueAndWriteStateLast) {
  run_.run(0, 1);
  EXPECT_THAT(get("loss"), ElementsAre(321));
  set("rate", {1});
  run_.run(1, 2);
  EXPECT_THAT(get("next"), ElementsAre(0, -8, -97));
  run_.run(2, 3);
  EXPECT_THAT(get("w"), ElementsAre(1, 2, 3));
  run_.run(3, 0);
  EXPECT_THAT(get("w"), ElementsAre(0, -8, -97));
  EXPECT_THAT(get("change"), ElementsAre(1, 10, 100));
}

// On CUDA the first run goes launch by launch, the second captures graphs, and the later ones replay them.
TEST_P(Pauses, CanBePassedOrStoppedAtInEachRun) {
  for (int step = 0; step < 8; ++step) {
    const int stop = step % 4;
    run_.run(0, stop);
    if (stop > 0) run_.run(stop, 0);
    EXPECT_THAT(get("loss"), ElementsAre(321 - 2 * 10101 * step));
    EXPECT_EQ(get("next"), get("w"));
  }
}

TEST_P(Pauses, LetARunBeAbandoned) {
  run_.run(0, 3);
  set("x", {1, 1, 1});
  run_.run(0, 1);
  EXPECT_THAT(get("loss"), ElementsAre(6));
  run_.run(1, 0);
  EXPECT_THAT(get("w"), ElementsAre(-1, 0, 1));
}

TEST_P(Pauses, ReportTheChecksBeforeThemAndNoOthers) {
  set("third", {0, 7});
  EXPECT_EQ(failure(0, 3), "");
  EXPECT_EQ(failure(3, 0), "third");
  set("second", {0, 7});
  EXPECT_EQ(failure(0, 1), "");
  EXPECT_EQ(failure(1, 2), "second");
  set("first", {0, 7});
  EXPECT_EQ(failure(0, 3), "first");
  EXPECT_EQ(failure(0, 1), "first");
  EXPECT_EQ(failure(1, 0), "first");
  EXPECT_THAT(get("w"), ElementsAre(1, 2, 3));
}

TEST_P(Pauses, ResumeOnlyWhereTheRunStopped) {
  const auto refuses = [&](int from_pause, int to_pause, const char* message) {
    EXPECT_THAT([&] { run_.run(from_pause, to_pause); }, ThrowsMessage<UserError>(HasSubstr(message)));
  };
  refuses(1, 0, "stopped at pause 1");
  refuses(0, 4, "to pause 4 of 3");
  run_.run(0, 2);
  refuses(1, 0, "stopped at pause 1");
  refuses(2, 2, "from pause 2 to pause 2");
  run_.run(2, 0);
  refuses(2, 0, "stopped at pause 2");
}

TEST_P(Pauses, AreRefusedByAnInstance) {
  EXPECT_THAT([&] { runtime::Instance{plan_}; },
              ThrowsMessage<UserError>(HasSubstr("test.gpir:10: the entry 'step' pauses here")));
}

INSTANTIATE_TEST_SUITE_P(Targets, Pauses, testing::Range<size_t>(0, runnable_targets().size()));

/// Where the host reads a value in a training step.
enum class Reads : uint8_t {
  never,
  loss_before_backward,
  loss_after_backward,
  loss_after_step,
  rows_after_step
};

constexpr int64_t kLayers = 8;
constexpr int64_t kWidth = 512;

/// A deep perceptron with momentum, whose gradients are summed over some batches.
std::string training_step(Reads reads, int64_t rows, int64_t batches) {
  using namespace ir;
  return program_text([&](Module& module, Builder& builder) {
    const auto state = [&](const char* kind, int64_t layer) {
      module.state.push_back({fmt::format("{}{}", kind, layer), {DType::f32, {kWidth, kWidth}}});
      return read(builder, module.state.back());
    };
    Values weights;
    Values momenta;
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      weights.push_back(state("w", layer));
      momenta.push_back(state("m", layer));
      if (reads == Reads::loss_before_backward) set_arrival(momenta.back(), batches);
    }
    Values sums(kLayers);
    Value y;
    Value loss;
    for (int64_t batch = 0; batch < batches; ++batch) {
      y = input(builder, fmt::format("x{}", batch), {DType::f32, {rows, kWidth}});
      const Value labels = input(builder, fmt::format("labels{}", batch), {DType::i64, {rows}});
      for (const Value given : {y, labels}) {
        if (reads == Reads::loss_before_backward || reads == Reads::loss_after_backward)
          set_arrival(given, batch);
      }
      for (const Value weight : weights) y = tanh(dot(y, weight, "bi,io->bo"));
      check(labels, kWidth, {}, "label");
      loss = reduce_sum(y * y, {0, 1});
      require(le(loss, 1e9), "the loss is too large");
      if (reads == Reads::loss_before_backward) pause(builder, fmt::format("loss{}", batch), loss);
      const Values gradients = grad({loss}, weights, {full_like(loss, 1)});
      for (int64_t i = 0; i < kLayers; ++i) sums[i] = sums[i] ? sums[i] + gradients[i] : gradients[i];
      if (reads == Reads::loss_after_backward) pause(builder, fmt::format("loss{}", batch), loss);
    }
    for (int64_t i = 0; i < kLayers; ++i) {
      const Value momentum = momenta[i] * 0.9 + sums[i];
      write(momenta[i]->name, momentum);
      write(weights[i]->name, weights[i] - momentum);
    }
    if (reads == Reads::loss_after_step) pause(builder, "loss", loss);
    if (reads == Reads::rows_after_step) pause(builder, "rows", cumsum(reduce_max(y, {1}), 0));
  });
}

plan::Plan planned(const std::string& text, const CompileOptions& options) {
  return driver::Compiler(options).without_code(fused_module(text, options));
}

/// The share of a step's arithmetic that comes before its first pause.
double share_before_pause(const plan::Variant& variant) {
  double before = 0;
  double all = 0;
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    all += static_cast<double>(variant.launches[index].flops);
    if (index < variant.pauses.at(0).launch) before = all;
  }
  return before / all;
}

TEST(PausePlacement, LetsEachUpdateFollowItsGradient) {
  for (const CompileOptions& target : runnable_targets()) {
    const int64_t plain = planned(training_step(Reads::never, 64, 1), target).arena_bytes;
    for (const Reads reads : {Reads::loss_before_backward, Reads::loss_after_backward, Reads::loss_after_step,
                              Reads::rows_after_step}) {
      SCOPED_TRACE(fmt::format("{}, case {}", target.arch, static_cast<int>(reads)));
      const plan::Plan plan = planned(training_step(reads, 64, 1), target);
      EXPECT_LE(plan.arena_bytes, plain * 103 / 100);
      EXPECT_LT(share_before_pause(plan.entries[0].variants[0]), 0.4);
    }
  }
}

TEST(PausePlacement, KeepsOnlyTheSumsOfGradientsFromOneBatchToTheNext) {
  for (const CompileOptions& target : runnable_targets()) {
    for (const Reads reads : {Reads::loss_before_backward, Reads::loss_after_backward}) {
      SCOPED_TRACE(fmt::format("{}, case {}", target.arch, static_cast<int>(reads)));
      const int64_t alone = planned(training_step(Reads::never, 8192, 1), target).arena_bytes;
      const int64_t gradients = kLayers * kWidth * kWidth * byte_size(DType::f32);
      const plan::Plan plan = planned(training_step(reads, 8192, 4), target);
      EXPECT_LE(plan.arena_bytes, (alone + gradients) * 103 / 100);
    }
  }
}

class PauseFaults : public testing::Test {
 protected:
  static const plan::Plan& original() {
    static const std::shared_ptr<const plan::Plan> plan = compiled(kModel, {.arch = "x86-64-v3"});
    return *plan;
  }

  std::string fault() const { return plan::find_fault(plan_).value_or(""); }
  plan::Buffer& buffer(const std::string& name) {
    return variant_.buffers.at(std::ranges::find(variant_.buffers, name, &plan::Buffer::name) -
                               variant_.buffers.begin());
  }

  plan::Plan plan_ = original();
  plan::Variant& variant_ = plan_.entries[0].variants[0];
};

TEST_F(PauseFaults, AreAbsentFromTheCompiledPlanAndItsFile) {
  EXPECT_EQ(fault(), "");
  EXPECT_EQ(plan::decode_tables(plan::encode_tables(plan_)).value().entries, plan_.entries);
  EXPECT_EQ(buffer("rate").after, 1);
  EXPECT_EQ(buffer("second").after, 1);
}

TEST_F(PauseFaults, AValueThatIsNotFinal) {
  variant_.pauses[0].output = variant_.pauses[1].output;
  EXPECT_THAT(fault(), HasSubstr("two pauses show the output 'next'"));
  variant_.pauses[1].output.reset();
  EXPECT_THAT(fault(), testing::ContainsRegex("writes 'next' .* after pause 1"));
}

TEST_F(PauseFaults, AStatusThatIsNotFinalOrIsMissing) {
  std::swap(buffer("loss.status").slot, buffer("next.status").slot);
  EXPECT_THAT(fault(), testing::ContainsRegex("writes 'next.status' .* after pause 1"));
  variant_.pauses.push_back(variant_.pauses.back());
  EXPECT_THAT(fault(), HasSubstr("no launch writes byte 0 of the status of pause 4"));
}

TEST_F(PauseFaults, ALateTensorThatIsTouchedEarly) {
  buffer("x").after = 1;
  EXPECT_THAT(fault(), testing::ContainsRegex("touches 'x' .*, which arrives only after pause 1"));
  buffer("x").after = 0;
  buffer("rate").after = 2;
  EXPECT_THAT(fault(), testing::ContainsRegex("touches 'rate' .*, which arrives only after pause 2"));
}

TEST_F(PauseFaults, StateThatIsWrittenBeforeTheLastPause) {
  variant_.pauses.back().launch = std::ssize(variant_.launches);
  EXPECT_THAT(fault(), HasSubstr("the commit point comes before the last pause"));
  variant_.commit_point = std::ssize(variant_.launches);
  EXPECT_THAT(fault(), HasSubstr("writes the state w before the commit point"));
}

TEST_F(PauseFaults, APauseInALoop) {
  const int64_t launch = variant_.pauses[0].launch;
  variant_.loops.push_back({launch - 1, launch + 1, 2});
  EXPECT_NE(fault(), "");
  EXPECT_THAT([&] { plan::verify_pauses(variant_); },
              ThrowsMessage<UserError>(HasSubstr("a loop holds pause 1")));
}

TEST_F(PauseFaults, NumbersOutOfRange) {
  const std::vector<std::function<void()>> plants{
      [&] { variant_.pauses[1].launch = variant_.pauses[0].launch - 1; },
      [&] { variant_.pauses[2].launch = 1000; },
      [&] { variant_.pauses[0].output = 3; },
      [&] { variant_.pauses[1].checks = 0; },
      [&] { variant_.pauses[2].checks = 4; },
      [&] { buffer("loss.status").slot = 4; },
      [&] { buffer("second").after = 4; },
      [&] { buffer("loss").after = 1; }};
  for (const auto& plant : plants) {
    variant_ = original().entries[0].variants[0];
    plant();
    EXPECT_THAT(fault(), HasSubstr(", outside "));
  }
}

}  // namespace
}  // namespace gradplan::test
