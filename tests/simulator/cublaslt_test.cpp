#include <cublasLt.h>

#include <array>

#include "tests/simulator/driver_fixture.h"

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

  template <class T>
  void describe(cublasLtMatmulDescAttributes_t attribute, T value) {
    EXPECT_OK(cublasLtMatmulDescSetAttribute(operation_, attribute, static_cast<const void*>(&value),
                                             sizeof(value)));
  }

  cublasStatus_t choose() {
    return cublasLtMatmulAlgoGetHeuristic(handle_, operation_, layouts_[0], layouts_[1], layouts_[2],
                                          layouts_[2], preference_, 1, &choice_, &choice_count_);
  }

  cublasStatus_t multiply(float alpha = 1, float beta = 0, uint64_t workspace_bytes = kWorkspaceBytes) {
    if (const cublasStatus_t status = choose(); status != CUBLAS_STATUS_SUCCESS) return status;
    return multiply_as_chosen(alpha, beta, workspace_bytes);
  }

  cublasStatus_t multiply_as_chosen(float alpha = 1, float beta = 0,
                                    uint64_t workspace_bytes = kWorkspaceBytes) {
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
  describe(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  layouts_[0] = layout(3, 2, 3);
  set(2, CUBLASLT_MATRIX_LAYOUT_ORDER, CUBLASLT_ORDER_ROW);
  for (int i = 0; i < 3; ++i) {
    set(i, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 2);
    set(i, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, std::array<int64_t, 3>{6, 0, 4}[i]);
  }
  EXPECT_TRUE(faults(multiply(), "the batches of A are 24 bytes apart"));
  EXPECT_OK(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 8U));
  EXPECT_OK(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 16U));
  EXPECT_OK(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 16U));
  EXPECT_OK(multiply());
  EXPECT_EQ(download<float>(d_, 8), (std::vector<float>{7, -1, 16, -1, 25, -1, 34, -1}));
}

TEST_F(CublasLt, MultipliesSeveralRaggedTiles) {
  constexpr int kM = 37;
  constexpr int kN = 9;
  constexpr int kK = 21;
  prepare();
  layouts_ = {layout(kM, kK, kM), layout(kK, kN, kK), layout(kM, kN, kM)};
  std::vector<float> values(kM * kK);
  for (int i = 0; i < kM * kK; ++i) values[i] = i * i % 23 - 11;
  a_ = b_ = upload(values);
  d_ = allocate(sizeof(float) * kM * kN);
  std::vector<float> expected(kM * kN);
  for (int i = 0; i < kM * kN; ++i) {
    for (int k = 0; k < kK; ++k) expected[i] += values[k * kM + i % kM] * values[i / kM * kK + k];
  }
  EXPECT_OK(multiply());
  EXPECT_EQ(download<float>(d_, kM * kN), expected);
}

TEST_F(CublasLt, ComputeTypesRoundTheFactors) {
  prepare();
  constexpr float kValue = 1 + 0x1p-8F + 0x1p-11F + 0x1p-20F;
  a_ = upload<float>({kValue, 0, 0, 0, 0, 0});
  const auto first_result = [&](cublasComputeType_t type) {
    describe(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, type);
    EXPECT_OK(multiply());
    return download<float>(d_, 1)[0];
  };
  EXPECT_EQ(first_result(CUBLAS_COMPUTE_32F), kValue);
  EXPECT_EQ(first_result(CUBLAS_COMPUTE_32F_FAST_TF32), 1 + 0x1p-8F + 0x1p-10F);
  EXPECT_EQ(first_result(CUBLAS_COMPUTE_32F_FAST_16BF), 1 + 0x1p-7F);
  set_variable("NVIDIA_TF32_OVERRIDE", "0");
  EXPECT_EQ(first_result(CUBLAS_COMPUTE_32F_FAST_TF32), kValue);
}

TEST_F(CublasLt, Bf16FactorsGiveF32OrBf16) {
  prepare();
  a_ = upload<uint16_t>({0x4380, 0, 0x3f80, 0, 0x3f80, 0});  // The first row is 256, 1, 1.
  b_ = upload<uint16_t>({0x3f80, 0x3f80, 0x4000, 0, 0, 0});  // The first column is 1, 1, 2.
  set(0, CUBLASLT_MATRIX_LAYOUT_TYPE, CUDA_R_16BF);
  EXPECT_TRUE(faults(choose(), "one type"));
  set(1, CUBLASLT_MATRIX_LAYOUT_TYPE, CUDA_R_16BF);
  EXPECT_OK(multiply());
  EXPECT_EQ(download<float>(d_, 1)[0], 259);
  set(2, CUBLASLT_MATRIX_LAYOUT_TYPE, CUDA_R_16BF);
  EXPECT_TRUE(faults(multiply_as_chosen(), "chosen for other types"));
  EXPECT_OK(multiply());
  EXPECT_EQ(download<uint16_t>(d_, 1)[0], 0x4382);  // 260
  describe(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, CUBLAS_COMPUTE_32F_FAST_16BF);
  EXPECT_TRUE(faults(choose(), "need the compute type"));
}

TEST_F(CublasLt, Epilogues) {
  prepare();
  const CUdeviceptr bias = upload<float>({-10, 3, 0});
  describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  const auto results = [&](cublasLtEpilogue_t epilogue) {
    describe(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    EXPECT_OK(multiply());
    return download<float>(d_, 4);
  };
  EXPECT_EQ(results(CUBLASLT_EPILOGUE_BIAS), (std::vector<float>{1, 17, -12, 1}));
  EXPECT_EQ(results(CUBLASLT_EPILOGUE_RELU), (std::vector<float>{11, 14, 0, 0}));
  EXPECT_EQ(results(CUBLASLT_EPILOGUE_RELU_BIAS), (std::vector<float>{1, 17, 0, 1}));
  // The form with erf gives -0.0455003 and 0.8413447.
  EXPECT_NEAR(results(CUBLASLT_EPILOGUE_GELU)[2], -0.0454023, 1e-6);
  EXPECT_NEAR(results(CUBLASLT_EPILOGUE_GELU_BIAS)[0], 0.8411920, 1e-6);

  describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias + 4);
  EXPECT_TRUE(faults(multiply_as_chosen(), "alignment of 16"));
  EXPECT_OK(multiply());
  describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias + 8);
  EXPECT_TRUE(faults(multiply(), "out of bounds: the bias"));
  describe(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, CUDA_R_16BF);
  EXPECT_TRUE(faults(choose(), "the type of D"));
  set(2, CUBLASLT_MATRIX_LAYOUT_ORDER, CUBLASLT_ORDER_ROW);
  EXPECT_TRUE(faults(choose(), "column-major D"));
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

TEST_F(CublasLt, HeuristicCanRefuse) {
  restart_with("GRADPLAN_SIMULATOR_LIBRARY_FLAW", "refuses");
  prepare();
  EXPECT_EQ(choose(), CUBLAS_STATUS_NOT_SUPPORTED);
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
