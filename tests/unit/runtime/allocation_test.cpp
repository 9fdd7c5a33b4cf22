// A program of its own, because it replaces operator new.

#include <array>
#include <atomic>
#include <cstdlib>
#include <new>

#include "runtime/instance.h"
#include "runtime/trace.h"
#include "tests/unit/runtime/hand_made.h"

namespace {
std::atomic<int64_t> allocations = 0;
}

void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes + 1)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace gradplan::test {
namespace {

TEST(Instance, AStepAllocatesNothing) {
  runtime::Trace trace(8);
  runtime::Instance instance(std::make_shared<plan::Plan>(counting_plan()), {.threads = 3, .trace = &trace});
  const std::array<int32_t, 6> labels{};
  float total = 0;
  const int64_t before = allocations;
  ASSERT_GT(before, 0);
  for (int step = 0; step < 100; ++step) {
    instance.run(0, 0, std::array<const void*, 1>{labels.data()}, std::array<void*, 1>{&total});
  }
  EXPECT_EQ(allocations, before);
  EXPECT_EQ(total, 99 * 6);
}

}  // namespace
}  // namespace gradplan::test
