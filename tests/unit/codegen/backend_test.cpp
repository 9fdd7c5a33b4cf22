#include "codegen/llvm/backend.h"

#include <gmock/gmock.h>
#include <llvm/AsmParser/Parser.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/MemoryBufferRef.h>
#include <llvm/Support/SourceMgr.h>

#include <future>

#include "tests/unit/codegen/running.h"

namespace gradplan::codegen {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

class BackendTest : public testing::Test {
 protected:
  /// Parses, prepares and optimizes LLVM IR.
  std::unique_ptr<llvm::Module> module_of(const Backend& backend, const std::string& text) {
    auto module = backend.new_module(context_);
    llvm::SMDiagnostic error;
    const bool failed = llvm::parseAssemblyInto({text, "test"}, module.get(), nullptr, error);
    internal_check(!failed, "{}", error.getMessage().str());
    for (llvm::Function& function : *module) {
      if (!function.isDeclaration()) backend.prepare_function(function);
    }
    backend.optimize(*module);
    return module;
  }
  std::string assembly(const Backend& backend, const std::string& text) {
    return backend.assembly(*module_of(backend, text));
  }
  cpu::CodeBlob machine_code(const std::string& text) {
    const Backend backend = cpu::make_backend("x86-64-v3");
    return cpu::link_blob(backend.object_file(*module_of(backend, text)));
  }
  void expect_refused(const std::string& text, const std::string& message) {
    EXPECT_THAT([&] { machine_code(text); }, ThrowsMessage<InternalError>(HasSubstr(message)));
  }

 private:
  llvm::LLVMContext context_;
};

TEST_F(BackendTest, UnknownArchsGetASuggestion) {
  EXPECT_THAT([] { cpu::make_backend("x86_64-v3"); },
              ThrowsMessage<UserError>(HasSubstr("did you mean 'x86-64-v3'")));
  EXPECT_THAT([] { cuda::make_backend("sm90"); },
              ThrowsMessage<UserError>(HasSubstr("did you mean 'sm_90'")));
  EXPECT_THAT([] { cpu::make_backend("sm_80"); }, ThrowsMessage<UserError>(HasSubstr("for target cpu")));
}

TEST_F(BackendTest, DescribesEachCpuArch) {
  const cpu::Arch& v3 = cpu::find_arch("x86-64-v3");
  const cpu::Arch& v4 = cpu::find_arch("x86-64-v4");
  EXPECT_EQ(v3.vector_bytes, 32);
  EXPECT_EQ(v3.vector_registers, 16);
  EXPECT_EQ(v4.vector_bytes, 64);
  EXPECT_EQ(v4.vector_registers, 32);
  EXPECT_THAT(features_of(v3), testing::AllOf(Contains("avx2"), Contains("fma"), Not(Contains("avx512f"))));
  EXPECT_THAT(features_of(v4), testing::IsSupersetOf(features_of(v3)));
  EXPECT_THAT(features_of(v4), Contains("avx512f"));
  EXPECT_THAT(features_of(v4), Not(Contains("avx512bf16")));
  EXPECT_THAT(features_of(cpu::find_arch("x86-64-v4-bf16")), Contains("avx512bf16"));
  EXPECT_EQ(cpu::find_arch(cpu::host_arch()).level,
            __builtin_cpu_supports("avx512vl") ? "x86-64-v4" : "x86-64-v3");
}

TEST_F(BackendTest, UsesTheWidestRegistersAndWholeUnalignedLoads) {
  const std::string text = R"(
    define void @square(ptr %p) {
      %x = load <16 x float>, ptr %p, align 4
      %y = fmul <16 x float> %x, %x
      store <16 x float> %y, ptr %p, align 4
      ret void
    })";
  EXPECT_THAT(assembly(cpu::make_backend("x86-64-v3"), text), HasSubstr("vmovups\t32(%rdi), %ymm"));
  EXPECT_THAT(assembly(cpu::make_backend("x86-64-v4"), text), HasSubstr("vmovups\t(%rdi), %zmm"));
}

TEST_F(BackendTest, BlobsRunWithConstantsCallsAndLargeFrames) {
  const MappedBlob blob(machine_code(R"(
    @table = private constant [3 x float] [float 2.0, float 3.0, float 5.0]
    define float @look_up(i64 %i) section ".text.apart" {
      %p = getelementptr float, ptr @table, i64 %i
      %x = load float, ptr %p
      ret float %x
    }
    define float @scaled(i64 %i) {
      %frame = alloca [65536 x float]
      %slot = getelementptr float, ptr %frame, i64 %i
      %x = call float @look_up(i64 %i)
      store volatile float %x, ptr %slot
      %y = fmul float %x, 1.5
      ret float %y
    })"));
  EXPECT_EQ(blob.function<float(int64_t)>("look_up")(1), 3.0F);
  EXPECT_EQ(blob.function<float(int64_t)>("scaled")(2), 7.5F);
}

TEST_F(BackendTest, AModuleWithNoFunctionsGivesAnEmptyBlob) { EXPECT_TRUE(machine_code("").bytes.empty()); }

TEST_F(BackendTest, BlobsReferToNothingOutside) {
  expect_refused("define float @f(float %x) { %y = call float @llvm.exp.f32(float %x) ret float %y }",
                 "undefined symbol 'expf'");
  expect_refused("@g = internal global i32 0 define void @f() { store i32 1, ptr @g ret void }",
                 "writable data");
  expect_refused(R"(define void @f() { call void asm sideeffect ".quad f", ""() ret void })", "R_X86_64_64");
}

TEST_F(BackendTest, InvalidIrAndLlvmErrorsAreInternalErrors) {
  expect_refused("define i32 @f() { %x = add i32 %x, 1 ret i32 %x }", "not valid");
  expect_refused(R"(define void @f() { call void asm sideeffect "nonsense", ""() ret void })", "nonsense");
}

/// Compiles on a thread of its own, and owns LLVM's objects as the compiler does.
void compile_on_another_thread(const std::string& text) {
  std::async(std::launch::async, [&] {
    const Backend backend = cpu::make_backend("x86-64-v3");
    const LeakedOnError<llvm::LLVMContext> context;
    const LeakedOnError module(backend.new_module(*context));
    llvm::SMDiagnostic error;
    ASSERT_FALSE(llvm::parseAssemblyInto({text, "test"}, &*module, nullptr, error));
    cpu::link_blob(backend.object_file(*module));
  }).get();
}

TEST_F(BackendTest, AFatalErrorIsAnExceptionAndLlvmStillWorks) {
  const std::string for_a_gpu =
      "define i32 @f() { %x = call i32 @llvm.nvvm.read.ptx.sreg.tid.x() ret i32 %x }";
  for (int round = 0; round < 2; ++round) {
    EXPECT_THAT([&] { compile_on_another_thread(for_a_gpu); },
                ThrowsMessage<InternalError>(HasSubstr("LLVM: Cannot select")));
    EXPECT_EQ(MappedBlob(machine_code("define i32 @f() { ret i32 7 }")).function<int32_t()>("f")(), 7);
  }
}

TEST_F(BackendTest, LlvmWithoutMemoryThrowsBadAlloc) {
  const Backend backend = cpu::make_backend("x86-64-v3");
  llvm::SmallVector<char, 0> bytes;
  EXPECT_THROW(bytes.reserve(size_t{1} << 60), std::bad_alloc);
}

const std::string kReverseKernel = R"(
  @tile = internal addrspace(3) global [32 x float] undef
  define ptx_kernel void @reverse(ptr %data) {
    %shared = addrspacecast ptr addrspace(3) @tile to ptr
    %i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
    %j = sub i32 31, %i
    %element = getelementptr float, ptr %data, i32 %i
    %mine = getelementptr float, ptr %shared, i32 %i
    %theirs = getelementptr float, ptr %shared, i32 %j
    %x = load float, ptr %element
    store float %x, ptr %mine
    call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)
    %y = load float, ptr %theirs
    store float %y, ptr %element
    ret void
  })";

TEST_F(BackendTest, PtxNamesItsAddressSpaces) {
  const std::string ptx = assembly(cuda::make_backend("sm_80"), kReverseKernel);
  for (const char* access : {"ld.global", "st.shared", "ld.shared", "st.global"}) {
    EXPECT_THAT(ptx, HasSubstr(access));
  }
}

TEST_F(BackendTest, PtxHasTheLowestVersionOfItsArch) {
  const std::map<std::string, std::string> versions{{"sm_80", "7.0"}, {"sm_86", "7.1"},  {"sm_89", "7.8"},
                                                    {"sm_90", "7.8"}, {"sm_100", "8.6"}, {"sm_120", "8.7"}};
  for (const auto& [arch, version] : versions) {
    EXPECT_THAT(assembly(cuda::make_backend(arch), kReverseKernel),
                HasSubstr(fmt::format(".version {}\n.target {}\n", version, arch)));
  }
}

}  // namespace
}  // namespace gradplan::codegen
