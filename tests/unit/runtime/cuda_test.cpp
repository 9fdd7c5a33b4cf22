// The CUDA executor, on the simulated GPU.

#include <cstdlib>
#include <numeric>
#include <thread>

#include "runtime/base/file.h"
#include "runtime/initializer.h"
#include "runtime/plan/validate.h"
#include "tests/unit/runtime/hand_made.h"

namespace gradplan::test {
namespace {

using runtime::Instance;

constexpr int64_t kProductElements = 64;
constexpr double kFallbackMark = 42;

plan::Plan cuda_plan() {
  plan::Plan plan = counting_plan_without_code(plan::Target::cuda);
  const SharedBytes ptx = map_file(COUNTING_PTX);
  plan.code.assign(ptx.view.begin(), ptx.view.end());
  return plan;
}

/// Its one entry is the product of the states a and b, into c. The fallback kernel only marks c[0].
plan::Plan product_plan(const plan::LibraryProduct& product) {
  plan::Plan plan = cuda_plan();
  plan.state.clear();
  plan.kernels = {{.name = "mark", .block_threads = 1}};
  plan::Variant variant{
      .launches = {{.arguments = {{0}, {1}, {2, plan::Access::write}}, .product = product}}};
  for (const char* name : {"a", "b", "c"}) {
    variant.buffers.push_back({name, plan::Space::state, std::ssize(plan.state), 0, kProductElements * 4});
    plan.state.push_back({{name, {DType::f32, {kProductElements}}}, {1}});
  }
  complete_arguments(variant);
  plan.entries = {{"multiply", {variant}}};
  EXPECT_EQ(plan::find_fault(plan), std::nullopt);
  return plan;
}

/// c, when each element of a and b holds its own position.
Values multiply(const plan::LibraryProduct& product) {
  Instance instance(share(product_plan(product)));
  Values positions(kProductElements);
  std::iota(positions.begin(), positions.end(), 0);
  for (const char* name : {"a", "b"}) {
    instance.write_state(name, io::HostTensor::from_values({DType::f32, {kProductElements}}, positions));
  }
  instance.run(0, 0, {}, {});
  return instance.read_state("c").values();
}

Values multiply_plainly(const plan::LibraryProduct& product) {
  Values c(kProductElements);
  for (int64_t batch = 0; batch < product.batch; ++batch) {
    const auto at = [&](const plan::Matrix& matrix, int64_t row, int64_t column) {
      return matrix.offset + batch * matrix.batch_stride + row * matrix.row_stride +
             column * matrix.column_stride;
    };
    for (int64_t i = 0; i < product.m; ++i) {
      for (int64_t j = 0; j < product.n; ++j) {
        for (int64_t k = 0; k < product.k; ++k) {
          c[at(product.c, i, j)] += static_cast<double>(at(product.a, i, k) * at(product.b, k, j));
        }
      }
    }
  }
  return c;
}

class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    set("GRADPLAN_CUDA_DRIVER", SIMULATED_DRIVER);
    set("GRADPLAN_CUBLASLT", SIMULATED_CUBLASLT);
    set("GRADPLAN_SIMULATOR_FAULT_LOG", folder_.path() + "/faults");
  }

  void TearDown() override {
    for (const char* name : variables_) unsetenv(name);
    EXPECT_TRUE(folder_.list().empty()) << "the simulator found a fault";
  }

  void set(const char* name, const std::string& value) {
    setenv(name, value.c_str(), 1);
    variables_.push_back(name);
  }

  static std::string refusal(const plan::Plan& plan = cuda_plan()) {
    return error_of([&] { const Instance instance(share(plan)); });
  }

 private:
  TemporaryFolder folder_;
  std::vector<const char*> variables_;
};

TEST_F(Cuda, RunsStepsFromAnyThreadAndSurvivesAFailedCheck) {
  for (const size_t traced : {0, 8}) {
    Instance instance(share(cuda_plan()), {.traced_launches = traced});
    EXPECT_EQ(count(instance, {0, 0, 0, 1, 4, 4}), 0);
    EXPECT_TRUE(mentions(error_of<runtime::DataError>([&] { count(instance, {0, 1, 5, 0, 0, 0}); }),
                         "label 5 at index [0,2]"));
    std::thread([&] { EXPECT_EQ(count(instance, {2, 2, 2, 2, 2, 0}), 6); }).join();
    instance.run(1, 0, {}, {});
    EXPECT_EQ(instance.read_state("counts").values(), (Values{4, 1, 5, 0, 2}));
    EXPECT_EQ(static_cast<bool>(mentions(instance.trace_json(), "tally")), traced > 0);
  }
}

TEST_F(Cuda, StateLargerThanTheStagingBlockArrivesWhole) {
  plan::Plan plan = cuda_plan();
  const StateVariable large{
      "w", {DType::f64, {600'001}}, StateRole::parameter, {Initializer::Kind::uniform, 0, 1}};
  plan.state.push_back({large, {1}});
  EXPECT_TRUE(Instance(share(plan), {.seed = 3}).read_state("w") == runtime::initial_value(large, 3));
}

TEST_F(Cuda, TheLibraryMultipliesEveryLayout) {
  for (const plan::Matrix& a : {plan::Matrix{0, 12, 4, 1}, {1, 21, 1, 5}, {2, 0, 6, 1}}) {
    for (const plan::Matrix& b : {plan::Matrix{0, 20, 5, 1}, {3, 25, 1, 4}}) {
      for (const int64_t batch : {1, 2}) {
        const plan::LibraryProduct product{batch, 3, 5, 4, a, b, {1, 19, 6, 1}};
        EXPECT_EQ(multiply(product), multiply_plainly(product));
      }
    }
  }
}

TEST_F(Cuda, TheLibraryMultipliesVectors) {
  const plan::Matrix unit{0, 0, 1, 1};
  for (const plan::LibraryProduct& product :
       {plan::LibraryProduct{1, 1, 1, 4, unit, unit, unit}, {1, 3, 5, 1, unit, unit, {0, 0, 5, 1}}}) {
    EXPECT_EQ(multiply(product), multiply_plainly(product));
  }
}

TEST_F(Cuda, AProductFallsBackOnItsKernel) {
  const plan::Matrix square{0, 0, 2, 1};
  set("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS", "0");
  EXPECT_EQ(multiply({1, 2, 2, 2, square, square, square})[0], kFallbackMark);
  set("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS", "1");
  set("GRADPLAN_CUBLASLT", "/no/such/library.so");
  EXPECT_EQ(multiply({1, 2, 2, 2, square, square, square})[0], kFallbackMark);
}

TEST_F(Cuda, LargeSharedMemoryIsReservedOrRefused) {
  plan::Plan plan = cuda_plan();
  plan.kernels[3].scratch_bytes = 100 << 10;
  Instance instance(share(plan));
  EXPECT_EQ(count(instance, {}), 0);
  plan.kernels[3].scratch_bytes = 200 << 10;
  EXPECT_TRUE(mentions(refusal(plan), "needs 200 KiB of shared memory"));
}

TEST_F(Cuda, RefusesWithoutADriver) {
  set("GRADPLAN_CUDA_DRIVER", "/no/such/library.so");
  EXPECT_TRUE(mentions(refusal(), "no NVIDIA driver was found"));
}

TEST_F(Cuda, RefusesAnOldDriver) {
  set("GRADPLAN_SIMULATOR_DRIVER_VERSION", "10020");
  EXPECT_TRUE(mentions(refusal(), "driver is too old"));
}

TEST_F(Cuda, RefusesWithoutAGpu) {
  set("GRADPLAN_SIMULATOR_DEVICES", "0");
  EXPECT_TRUE(mentions(refusal(), "found no GPU"));
}

TEST_F(Cuda, RefusesAnOlderGpu) {
  plan::Plan plan = cuda_plan();
  plan.arch = "sm_90";
  EXPECT_TRUE(mentions(refusal(plan), "for sm_90 or newer"));
}

TEST_F(Cuda, RefusesTooLittleMemory) {
  plan::Plan plan = cuda_plan();
  plan.arena_bytes = int64_t{1} << 40;
  EXPECT_TRUE(mentions(refusal(plan), "too little GPU memory: the plan needs 1.00 TiB"));
}

}  // namespace
}  // namespace gradplan::test
