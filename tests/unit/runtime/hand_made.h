#pragma once

#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "runtime/instance.h"

/// Plans written by hand, so that the runtime is tested without the compiler.
namespace gradplan::test {

/// The message of the `Error` that `body` throws.
template <class Error = UserError, class Body>
std::string error_of(Body body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

testing::AssertionResult mentions(const std::string& text, const std::string& part);

/// A fresh folder that is removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }
  /// Makes the file, and any folders above it. Returns its path.
  std::string write(const std::string& name, const std::string& contents) const;
  std::vector<std::string> list() const;

 private:
  std::string path_;
};

constexpr int64_t kCounts = 5;
using Labels = std::array<int32_t, 6>;
using Values = std::vector<double>;

/// The entry "count" takes `label: i32[2,3]`, and checks that each is below kCounts. It then adds the
/// constant 0.5 times the hyperparameter `lr` (default 2) to the parameter `counts: f32[5]` at each label.
/// Its output `total` is the sum of the counts before that. The entry "idle" does nothing.
///
/// There is no code yet. The kernels take:
///   check(label, status), total(counts, total), scale(half, lr, step), tally(label, step, status, counts)
plan::Plan counting_plan_without_code(plan::Target target);

/// Says of each argument that the launch touches all of it, and means its latest value.
void complete_arguments(plan::Variant& variant);

/// That plan for the CPU. Its code only jumps to functions of this program.
plan::Plan counting_plan();

std::shared_ptr<const plan::Plan> share(plan::Plan plan);

/// Runs the entry "count", and returns its total.
float count(runtime::Instance& instance, const Labels& labels);

}  // namespace gradplan::test
