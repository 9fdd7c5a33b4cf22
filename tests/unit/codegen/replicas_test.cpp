// Plans with collectives, on threads that stand for the ranks: against the interpreter, and with planted
// faults.

#include <gmock/gmock.h>

#include <barrier>
#include <cstring>
#include <future>
#include <random>

#include "driver/driver.h"
#include "ir/text/text.h"
#include "passes/pipeline.h"
#include "plan/pauses.h"
#include "plan/validate.h"
#include "runtime/instance.h"
#include "runtime/replicas/callbacks.h"
#include "tests/unit/codegen/differential.h"
#include "tests/unit/codegen/host_run.h"

namespace gradplan::test {
namespace {

using testing::HasSubstr;

constexpr int64_t kRanks = 3;

/// Momentum with a clipped norm. The gradient of `v` builds up over a loop, and that of `w` passes a gather.
constexpr const char* kModel = R"(gpir 1
state parameter @w: f64[19,17] = constant(0.0)
state parameter @v: f64[17,17] = constant(0.0)
state optimizer @m: f64[19,17] = constant(0.0)
state buffer @average: f64[17] = constant(0.0)
func @step(%x: f64[4,19], %label: i64[4]) {
  %w = read {state = "w"} : f64[19,17]
  %v = read {state = "v"} : f64[17,17]
  %m = read {state = "m"} : f64[19,17]
  %average = read {state = "average"} : f64[17]
  check %label {limit = 17, ignored = [], subject = "label"}
  %own = dot %x, %w {equation = "bi,io->bo"}
  %all = all_gather %own {replicas = 3}
  %top = reduce_max %all {axes = [0]}
  %start = sub %own, %top
  %h = scan %start {trips = 3, carried = 1, reverse = 0} {
    %before = argument : f64[4,17]
    %mixed = dot %before, %v {equation = "bi,io->bo"}
    %shared = all_reduce %mixed {replicas = 3, combiner = "sum"}
    %both = add %shared, %before
    %after = tanh %both
    yield %after
  }
  %losses = cross_entropy %h, %label {axis = 1}
  %loss = reduce_sum %losses {axes = [0]}
  %one = constant {value = 1.0} : f64[]
  %own.dw, %own.dv = grad %loss, %one, %w, %v {outputs = 1}
  %dw = parameter_gradient %own.dw
  %dv = parameter_gradient %own.dv
  %norm = vector_norm %dw {axes = [0,1]}
  %norms = broadcast %norm {axes = []} : f64[19,17]
  %clipped = div %dw, %norms
  %m.new = add %m, %clipped
  %w.new = sub %w, %m.new
  %v.new = sub %v, %dv
  %latest = reduce_sum %own {axes = [0]}
  %average.new = add %average, %latest
  %most = all_reduce %loss {replicas = 3, combiner = "max"}
  write %m.new {state = "m"}
  write %w.new {state = "w"}
  write %v.new {state = "v"}
  write %average.new {state = "average"}
  return %loss, %most, %own.dv
}
)";

/// A transport for the C API's callbacks that does nothing until it is waited for, as late as it may.
class Threads {
 public:
  std::shared_ptr<runtime::Communicator> communicator(size_t rank) {
    const auto start = [](void* place, const gp_exchange* exchange) {
      static_cast<Place*>(place)->exchange = exchange;
      return 0;
    };
    const auto finish = [](void* place, int may_block, int* out_done) {
      if (may_block != 0) static_cast<Place*>(place)->owner->exchange(*static_cast<Place*>(place));
      *out_done = may_block;
      return 0;
    };
    places_.at(rank).owner = this;
    return runtime::make_communicator({&places_.at(rank), rank, kRanks, start, finish});
  }

 private:
  struct Place {
    Threads* owner = nullptr;
    const gp_exchange* exchange = nullptr;
  };

  template <class T>
  std::vector<T> result_for(const Place& own) const {
    const gp_exchange& exchange = *own.exchange;
    const size_t first =
        exchange.collective == GP_REDUCE_SCATTER ? (&own - places_.data()) * exchange.count : 0;
    std::vector<T> result;
    for (const Place& other : places_) {
      const T* part = static_cast<const T*>(other.exchange->source) + first;
      if (exchange.collective == GP_BROADCAST && &other != &places_.at(exchange.root)) continue;
      if (result.empty() || exchange.collective == GP_ALL_GATHER) {
        result.insert(result.end(), part, part + exchange.count);
        continue;
      }
      for (size_t i = 0; i < exchange.count; ++i)
        result[i] = exchange.combiner == GP_SUM ? result[i] + part[i] : std::max(result[i], part[i]);
    }
    return result;
  }

  void exchange(const Place& own) {
    const auto deliver = [&](const auto& result) {
      barrier_.arrive_and_wait();
      std::memcpy(own.exchange->target, result.data(), result.size() * sizeof result[0]);
    };
    barrier_.arrive_and_wait();
    const std::string_view dtype = own.exchange->dtype;
    if (dtype == "f64") deliver(result_for<double>(own));
    if (dtype == "i64") deliver(result_for<int64_t>(own));
    if (dtype == "u8") deliver(result_for<uint8_t>(own));
  }

  std::array<Place, kRanks> places_;
  std::barrier<> barrier_{kRanks};
};

std::shared_ptr<const plan::Plan> compiled(CompileOptions options) {
  options.replicas = kRanks;
  auto plan = std::make_shared<plan::Plan>(driver::Compiler(options).generate(fused_module(kModel, options)));
  EXPECT_EQ(plan::find_fault(*plan).value_or(""), "");
  return plan;
}

const std::shared_ptr<const plan::Plan>& plain() {
  static const std::shared_ptr<const plan::Plan> plan = compiled({});
  return plan;
}

ir::Tensor drawn(const TensorType& type, uint64_t seed) {
  std::mt19937_64 random(seed);
  return ir::generate(type, [&](const ir::Ints&) {
    return is_float(type.dtype) ? ir::Scalar{.real = static_cast<double>(random() % 1000) / 2500 - 0.2}
                                : ir::Scalar{.integer = static_cast<int64_t>(random() % 17)};
  });
}

std::vector<double> values_of(const ir::Tensor& tensor) {
  std::vector<double> values;
  values.reserve(tensor.elements.size());
  for (const ir::Scalar& element : tensor.elements)
    values.push_back(element.real + static_cast<double>(element.integer));
  return values;
}

/// Each rank's inputs and state. The buffer starts differently on each.
struct Data {
  Data() {
    for (uint64_t rank = 0; rank < kRanks; ++rank) {
      inputs.push_back(
          {{"x", drawn({DType::f64, {4, 19}}, rank)}, {"label", drawn({DType::i64, {4}}, rank)}});
      ir::NamedTensors& own = state.emplace_back();
      for (const plan::StateSlot& slot : plain()->state)
        own[slot.variable.name] =
            drawn(slot.variable.type, own.size() + (slot.variable.role == StateRole::buffer ? rank : 0));
    }
  }

  std::vector<ir::NamedTensors> inputs;
  std::vector<ir::NamedTensors> state;
};

struct Result {
  std::map<std::string, std::vector<double>> tensors;
  std::string failure;
};

Result run_rank(const std::shared_ptr<const plan::Plan>& plan, const Data& data, Threads& threads,
                size_t rank) {
  runtime::Instance instance(plan, {.threads = 1, .communicator = threads.communicator(rank)});
  const auto on_host = [](const ir::Tensor& tensor) {
    return io::HostTensor::from_values(tensor.type, values_of(tensor));
  };
  for (const auto& [name, tensor] : data.state[rank]) instance.write_state(name, on_host(tensor));
  const plan::Variant& variant = plan->entries[0].variants[0];
  std::map<std::string, io::HostTensor> slots;
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  inputs.reserve(variant.inputs.size());
  outputs.reserve(variant.outputs.size());
  for (const plan::Slot& slot : variant.inputs)
    inputs.push_back((slots[slot.name] = on_host(data.inputs[rank].at(slot.name))).data.data());
  for (const plan::Slot& slot : variant.outputs)
    outputs.push_back((slots[slot.name] = io::HostTensor::zeros(slot.type)).data.data());
  Result result;
  try {
    instance.run(0, 0, inputs, outputs);
    for (const plan::Slot& slot : variant.outputs) result.tensors[slot.name] = slots[slot.name].values();
    for (const auto& [name, tensor] : data.state[rank])
      result.tensors[name] = instance.read_state(name).values();
  } catch (const UserError& error) {
    result.failure = error.what();
    for (const auto& [name, tensor] : data.state[rank])
      EXPECT_EQ(instance.read_state(name).values(), values_of(tensor)) << name;
  }
  return result;
}

std::vector<Result> run_ranks(const std::array<std::shared_ptr<const plan::Plan>, kRanks>& plans,
                              const Data& data) {
  Threads threads;
  std::array<std::future<Result>, kRanks> runs;
  for (size_t rank = 0; rank < kRanks; ++rank)
    runs.at(rank) =
        std::async(std::launch::async, [&, rank] { return run_rank(plans.at(rank), data, threads, rank); });
  return {runs[0].get(), runs[1].get(), runs[2].get()};
}

void expect_interpreters_results(const std::shared_ptr<const plan::Plan>& plan) {
  Data data;
  const std::vector<Result> results = run_ranks({plan, plan, plan}, data);
  ir::Module module = ir::parse(kModel, "test.gpir");
  passes::run_through("replicate", module, driver::Compiler({.replicas = kRanks}).settings());
  std::vector<ir::NamedTensors> expected = ir::interpret(*module.functions[0], data.inputs, data.state);
  for (size_t rank = 0; rank < kRanks; ++rank) {
    ASSERT_EQ(results[rank].failure, "");
    expected[rank].merge(data.state[rank]);
    for (const auto& [name, tensor] : expected[rank])
      EXPECT_THAT(results[rank].tensors.at(name),
                  testing::Pointwise(testing::DoubleNear(1e-10), values_of(tensor)))
          << name;
    for (const char* name : {"w", "v", "m"})
      EXPECT_EQ(results[rank].tensors.at(name), results[0].tensors.at(name));
  }
}

TEST(Replicas, DoWhatTheInterpreterDoes) { expect_interpreters_results(plain()); }

TEST(Replicas, DoSoInChunksAndWithRecomputation) {
  expect_interpreters_results(compiled(with_every_rewrite({})));
}

TEST(Replicas, DoSoWithAShardedOptimizer) {
  const auto plan = compiled({.shard_optimizer = true});
  EXPECT_EQ(plan->state[runtime::find_state(*plan, "m")].variable.type.shape, Shape{108});
  expect_interpreters_results(plan);
}

TEST(Replicas, DoSoWithShardedParameters) {
  const auto plan = compiled({.shard_parameters = true});
  EXPECT_EQ(plan->state[runtime::find_state(*plan, "v")].variable.type.shape, Shape{97});
  expect_interpreters_results(plan);
}

TEST(Replicas, AllReportTheFirstBadLabelAndChangeNothing) {
  Data data;
  data.inputs[1].at("label").elements[3].integer = 17;
  data.inputs[2].at("label").elements[0].integer = -1;
  for (const Result& result : run_ranks({plain(), plain(), plain()}, data))
    EXPECT_THAT(result.failure, HasSubstr("label 17 at index [3] on rank 1"));
}

TEST(Replicas, AllRefuseAnotherPlan) {
  auto other = std::make_shared<plan::Plan>(*plain());
  other->code.push_back(std::byte{0});
  for (const Result& result : run_ranks({plain(), plain(), other}, Data()))
    EXPECT_THAT(result.failure, HasSubstr("rank 2 is about to run another plan than rank 0"));
}

/// A step that ends with `last_line`.
std::string plain_descent(const std::string& last_line) {
  return R"(gpir 2
state parameter @w: f64[19,17] = constant(0.0)
func @step(%x: f64[4,19], %label: i64[4]) {
  %w = read {state = "w"} : f64[19,17]
  check %label {limit = 17, ignored = [], subject = "label"}
  %h = dot %x, %w {equation = "bi,io->bo"}
  %losses = cross_entropy %h, %label {axis = 1}
  %loss = reduce_sum %losses {axes = [0]}
  %one = constant {value = 1.0} : f64[]
  %own = grad %loss, %one, %w {outputs = 1}
  %dw = parameter_gradient %own
  %w.new = sub %w, %dw
  write %w.new {state = "w"}
  )" + last_line +
         "\n}\n";
}

/// Rank 0 alone has a pause, and goes on whatever that reports. Gives each rank's failures and new weight.
std::vector<Result> run_with_one_pause(const Data& data) {
  const CompileOptions options{.replicas = kRanks};
  Threads threads;
  std::vector<std::future<Result>> runs;
  runs.reserve(kRanks);
  for (size_t rank = 0; rank < kRanks; ++rank) {
    const std::string text = plain_descent(rank == 0 ? R"(pause %loss {name = "loss"})" : "");
    const auto plan =
        std::make_shared<plan::Plan>(driver::Compiler(options).generate(fused_module(text, options)));
    runs.push_back(std::async(std::launch::async, [&, text, plan, rank] {
      HostRun host(text, plan,
                   {.threads = 1, .communicator = threads.communicator(rank), .allows_other_plans = true});
      host.set(data.state[rank]);
      host.set(data.inputs[rank]);
      Result result;
      const int pauses = rank == 0 ? 1 : 0;
      for (int pause = 0; pause <= pauses; ++pause) {
        try {
          host.run(pause, pause < pauses ? pause + 1 : 0);
        } catch (const UserError& error) {
          result.failure += fmt::format("{};", error.what());
        }
      }
      result.tensors["w"] = host.tensors["w"].values();
      return result;
    }));
  }
  return {runs[0].get(), runs[1].get(), runs[2].get()};
}

TEST(Replicas, MayPauseAloneForTheirOwnValues) {
  const Data data;
  const std::vector<Result> results = run_with_one_pause(data);
  EXPECT_NE(results[0].tensors.at("w"), values_of(data.state[0].at("w")));
  for (const Result& result : results) {
    EXPECT_EQ(result.failure, "");
    EXPECT_EQ(result.tensors, results[0].tensors);
  }
}

TEST(Replicas, ReportOnlyTheirOwnChecksAtAPause) {
  Data data;
  data.inputs[1].at("label").elements[3].integer = 17;
  const std::vector<Result> results = run_with_one_pause(data);
  EXPECT_EQ(results[0].failure, "rank 1 has bad data;");
  EXPECT_THAT(results[1].failure, testing::MatchesRegex("[^;]*label 17 at index .3. on rank 1[^;]*;"));
  data.inputs[0].at("label").elements[2].integer = 18;
  EXPECT_THAT(run_with_one_pause(data)[0].failure,
              testing::MatchesRegex(".*label 18 at index .2. is [^;]*;.*label 18 at index .2. on rank 0.*"));
}

TEST(Replicas, GiveAPauseABucketOfItsOwn) {
  const std::string text = plain_descent(R"(%all = all_reduce %loss {replicas = 3, combiner = "sum"}
                                            pause %all {name = "loss"})");
  const CompileOptions options{.replicas = kRanks};
  const plan::Plan plan = driver::Compiler(options).generate(fused_module(text, options));
  const plan::Variant& variant = plan.entries[0].variants[0];
  std::vector<int64_t> counts;
  for (const plan::Launch& launch : std::span(variant.launches).first(variant.pauses.at(0).launch)) {
    if (launch.collective() != nullptr) counts.push_back(launch.collective()->count);
  }
  EXPECT_THAT(counts, testing::ElementsAre(1));
  EXPECT_TRUE(plan::communicates(variant, {0, 0}));
}

class CollectiveVerifier : public testing::Test {
 protected:
  std::string fault() const { return plan::find_fault(plan_).value_or(""); }

  plan::Launch& first(plan::Collective::Kind kind, size_t buffers) {
    return *std::ranges::find_if(variant_.launches, [&](const plan::Launch& launch) {
      return launch.collective() != nullptr && launch.collective()->kind == kind &&
             launch.arguments.size() >= buffers;
    });
  }
  plan::Launch& bucket() { return first(plan::Collective::Kind::all_reduce, 2); }

  plan::Plan plan_ = *plain();
  plan::Variant& variant_ = plan_.entries[0].variants[0];
};

TEST_F(CollectiveVerifier, FindsABucketThatIsTooLong) {
  ++std::get<plan::Collective>(bucket().action).count;
  EXPECT_THAT(fault(), HasSubstr("and its bucket has"));
}

TEST_F(CollectiveVerifier, FindsAMemberOutsideItsBucket) {
  plan::Buffer& member = variant_.buffers[bucket().arguments[1].buffer];
  member.offset = std::exchange(plan_.arena_bytes, plan_.arena_bytes + member.bytes + 64) + 64;
  EXPECT_THAT(fault(), HasSubstr("does not follow on in its bucket"));
}

TEST_F(CollectiveVerifier, FindsAnUpdateThatDoesNotWaitForItsBucket) {
  for (plan::Launch& launch : variant_.launches)
    std::erase(launch.waits, &bucket() - variant_.launches.data());
  EXPECT_THAT(fault(), HasSubstr("without waiting for"));
}

TEST_F(CollectiveVerifier, FindsAGatherForAnotherNumberOfReplicas) {
  ++plan_.replicas;
  EXPECT_THAT(fault(), HasSubstr("do not suit 4 replicas"));
}

TEST_F(CollectiveVerifier, FindsCollectivesOnTwoStreams) {
  for (size_t index = 1; index < variant_.launches.size(); ++index)
    variant_.launches[index].waits = {static_cast<int64_t>(index) - 1};
  ASSERT_EQ(fault(), "");
  bucket().stream = 5;
  EXPECT_THAT(fault(), HasSubstr("could enter them in different orders"));
}

TEST_F(CollectiveVerifier, FindsAStatusThatOneReplicaKeepsToItself) {
  const auto gathers_status = [&](const plan::Launch& launch) {
    return launch.collective() != nullptr &&
           variant_.buffers[launch.arguments[0].buffer].type == TensorType{DType::i64, {3}};
  };
  plan::Launch& gather = *std::ranges::find_if(variant_.launches, gathers_status);
  gather.action = plan::KernelCall{0};
  EXPECT_THAT(fault(), HasSubstr("the status is one replica's own"));
}

}  // namespace
}  // namespace gradplan::test
