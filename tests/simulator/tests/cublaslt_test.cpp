#include <cublasLt.h>

#include <array>

#include "tests/simulator/tests/driver_fixture.h"

namespace gradplan::simulator {
namespace {

constexpr uint64_t kWorkspaceBytes = 1024;

void* as_pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

/// d (2x2) = a (2x3) times b (3x2), all by columns, until a test changes something.
class CublasLt : public DriverFixture {
 protected:
  void prepare() {
    EXPECT_OK(cublasLtCreate(&handle_));
    EXPECT_OK(cublasLtMatmulDescCreate(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    EXPECT_OK(cublasLtMatmulPreferenceCreate(&preference_));
    EXPECT_OK(prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes));
    EXPECT_OK(prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    layouts_ = {layout(2, 3, 2), layout(3, 2, 3), layout(2, 2, 2)};
    a_ = upload<float>({1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12});
    b_ = upload<float>({1, 0, 2, 0, 1, -1});
    d_ = allocate(32);
    workspace_ = upload(std::vector<char>(kWorkspaceBytes));
  }

  static cublasLtMatrixLayout_t layout(uint64_t rows, uint64_t columns, int64_t leading_dimension) {
    cublasLtMatrixLayout_t result = nullptr;
    EXPECT_OK(cublasLtMatrixLayoutCreate(&result, CUDA_R_32F, rows, columns, leading_dimension));
    return result;
  }

  template <class T>
  void set(int matrix, cublasLtMatrixLayoutAttribute_t attribute, T value) {
    EXPECT_OK(cublasLtMatrixLayoutSetAttribute(layouts_[matrix], attribute, &value, sizeof(value)));
  }

  template <class T>
  cublasStatus_t prefer(cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    return cublasLtMatmulPreferenceSetAttribute(preference_, attribute, &value, sizeof(value));
  }

  cublasStatus_t choose() {
    return cublasLtMatmulAlgoGetHeuristic(handle_, operation_, layouts_[0], layouts_[1], layouts_[2],
                                          layouts_[2], preference_, 1, &choice_, &choice_count_);
  }

  cublasStatus_t multiply(float alpha = 1, float beta = 0, uint64_t workspace_bytes = kWorkspaceBytes) {
    if (const cublasStatus_t status = choose(); status != CUBLAS_STATUS_SUCCESS) return status;
    return cublasLtMatmul(handle_, operation_, &alpha, as_pointer(a_), layouts_[0], as_pointer(b_),
                          layouts_[1], &beta, as_pointer(d_), layouts_[2], as_pointer(d_), layouts_[2],
                          &choice_.algo, as_pointer(workspace_), workspace_bytes, stream());
  }

  cublasLtHandle_t handle_ = nullptr;
  cublasLtMatmulDesc_t operation_ = nullptr;
  cublasLtMatmulPreference_t preference_ = nullptr;
  std::array<cublasLtMatrixLayout_t, 3> layouts_{};
  cublasLtMatmulHeuristicResult_t choice_{};
  int choice_count_ = -1;
  CUdeviceptr a_ = 0;
  CUdeviceptr b_ = 0;
  CUdeviceptr d_ = 0;
  CUdeviceptr workspace_ = 0;
};
using CublasLtDeathTest = CublasLt;

TEST_F(CublasLt, MultipliesByColumnsAndScribblesOnTheWorkspace) {
  prepare();
  EXPECT_OK(multiply());
  EXPECT_EQ(download<float>(d_, 4), (std::vector<float>{11, 14, -2, -2}));
  EXPECT_EQ(download<int>(workspace_, 1)[0], -1);
  EXPECT_OK(multiply(2, 1));
  EXPECT_EQ(download<float>(d_, 4), (std::vector<float>{33, 42, -6, -6}));
}

TEST_F(CublasLt, TransposesStridedBatches) {
  prepare();
  const int32_t transpose = CUBLAS_OP_T;
  EXPECT_OK(
      cublasLtMatmulDescSetAttribute(operation_, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof(transpose)));
  layouts_[0] = layout(3, 2, 3);
  set(2, CUBLASLT_MATRIX_LAYOUT_ORDER, CUBLASLT_ORDER_ROW);
  for (int i = 0; i < 3; ++i) {
    set(i, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 2);
    set(i, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, std::array<int64_t, 3>{6, 0, 4}[i]);
  }
  EXPECT_OK(multiply());
  EXPECT_EQ(download<float>(d_, 8), (std::vector<float>{7, -1, 16, -1, 25, -1, 34, -1}));
}

TEST_F(CublasLt, ChecksDescriptors) {
  prepare();
  EXPECT_TRUE(faults(prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1), "takes 8 bytes, not 4"));
  layouts_[0] = layout(2, 3, 1);
  EXPECT_TRUE(faults(choose(), "leading dimension of 1"));
  layouts_[0] = layout(2, 4, 2);
  EXPECT_TRUE(faults(choose(), "shapes do not agree"));
  layouts_[0] = layout(2, 3, 2);
  EXPECT_OK(prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_MASK));
  EXPECT_TRUE(faults(choose(), "partial sums"));
  set(0, CUBLASLT_MATRIX_LAYOUT_ORDER, 999);
  EXPECT_TRUE(faults(choose(), "order 999"));
}

TEST_F(CublasLt, HoldsTheCallerToThePreference) {
  prepare();
  EXPECT_TRUE(faults(multiply(1, 0, 512), "the algorithm needs 1024"));
  a_ += 4;
  EXPECT_TRUE(faults(multiply(), "alignment of 256"));
  EXPECT_OK(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 4U));
  EXPECT_OK(multiply());
  a_ += 24;
  EXPECT_TRUE(faults(multiply(), "out of bounds: A"));
}

TEST_F(CublasLt, HeuristicCanFindNothing) {
  restart_with("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS", "0");
  prepare();
  EXPECT_OK(choose());
  EXPECT_EQ(choice_count_, 0);
}

TEST_F(CublasLtDeathTest, InputsMustBeWrittenAndApartFromTheOutputs) {
  prepare();
  const auto run = [&](float beta) {
    multiply(1, beta);
    exit_after_sticky_error(CUDA_ERROR_LAUNCH_FAILED);
  };
  EXPECT_EXIT(run(1), testing::ExitedWithCode(0), "of C was never written");
  d_ = b_;
  EXPECT_EXIT(run(0), testing::ExitedWithCode(0), "of B was never written, or is also D");
  d_ = workspace_;
  EXPECT_EXIT(run(0), testing::ExitedWithCode(0), "of D was never written, or is also D or the workspace");
}

}  // namespace
}  // namespace gradplan::simulator
