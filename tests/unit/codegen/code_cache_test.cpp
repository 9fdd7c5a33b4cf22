#include "codegen/code_cache.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "ir/text/text.h"
#include "tests/unit/codegen/differential.h"

namespace gradplan::test {
namespace {

namespace fs = std::filesystem;

std::string model(const std::string& last_op) {
  return R"(gpir 2
func @step(%x: f32[24,40], %w: f32[40,56], %other: f32[7]) {
  %y = dot %x, %w {equation = "bi,io->bo"}
  %z = )" +
         last_op + R"( %other
  return %y, %z
})";
}

class CodeCacheTest : public testing::TestWithParam<const char*> {
 protected:
  void TearDown() override { fs::remove_all(folder_); }

  plan::Plan compile(const std::string& text, const std::string& compiler = "one") const {
    return driver::Compiler({.arch = GetParam()}, codegen::CodeCache(folder_, compiler))
        .compile(ir::parse(text, "test.gpir"));
  }

  /// Marks each entry as old, and gives how many were written since the last call.
  int64_t new_entries() const {
    const fs::file_time_type old = fs::file_time_type::clock::now() - std::chrono::hours(1);
    int64_t count = 0;
    for (const fs::path& path : entries()) {
      count += fs::last_write_time(path) > old + std::chrono::minutes(30) ? 1 : 0;
      fs::last_write_time(path, old);
    }
    return count;
  }

  std::vector<fs::path> entries() const {
    std::vector<fs::path> paths{fs::directory_iterator(folder_), {}};
    std::erase_if(paths, [](const fs::path& path) { return path.extension() == ".timestamp"; });
    return paths;
  }

  fs::path folder_ = fs::path(testing::TempDir()) / fmt::format("gradplan-kernels-{}", getpid());
};

TEST_P(CodeCacheTest, APlanIsTheSameWithItAndWithout) {
  const plan::Plan uncached =
      driver::Compiler({.arch = GetParam()}).compile(ir::parse(model("exp"), "test.gpir"));
  EXPECT_EQ(compile(model("exp")), uncached);
  EXPECT_EQ(new_entries(), std::ssize(uncached.kernels));
  EXPECT_EQ(compile(model("exp")), uncached);
  EXPECT_EQ(new_entries(), 0);
  EXPECT_EQ(fs::status(folder_).permissions(), fs::perms::owner_all);
}

TEST_P(CodeCacheTest, AnEditedModelCompilesOnlyWhatChanged) {
  compile(model("exp"));
  new_entries();
  compile("\n\n" + model("exp"));
  EXPECT_EQ(new_entries(), 0);
  compile(model("log"));
  EXPECT_EQ(new_entries(), 1);
}

TEST_P(CodeCacheTest, AnotherCompilerTakesNothingFromIt) {
  const plan::Plan plan = compile(model("exp"));
  new_entries();
  compile(model("exp"), "another");
  EXPECT_EQ(new_entries(), std::ssize(plan.kernels));
}

TEST_P(CodeCacheTest, DamagedEntriesAreCompiledAgain) {
  const plan::Plan plan = compile(model("exp"));
  for (const double share : {0.0, 0.001, 0.9}) {
    for (const fs::path& path : entries())
      fs::resize_file(path, static_cast<uintmax_t>(share * static_cast<double>(fs::file_size(path))));
    EXPECT_EQ(compile(model("exp")), plan);
  }
  for (const fs::path& path : entries())
    std::fstream(path, std::ios::in | std::ios::out).seekp(100) << "damage";
  EXPECT_EQ(compile(model("exp")), plan);
}

TEST_P(CodeCacheTest, AFolderThatCannotBeMadeIsNoError) {
  std::ofstream(folder_) << "a file";
  EXPECT_FALSE(compile(model("exp")).code.empty());
}

INSTANTIATE_TEST_SUITE_P(, CodeCacheTest, testing::Values("x86-64-v3", "sm_80"));

}  // namespace
}  // namespace gradplan::test
