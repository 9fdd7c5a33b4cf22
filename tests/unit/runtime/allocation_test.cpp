// A program of its own, because it replaces operator new.

#include <atomic>
#include <cstdlib>
#include <new>

#include "runtime/instance.h"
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
  runtime::Instance instance(share(counting_plan()), {.threads = 3, .traced_launches = 8});
  const int64_t before = allocations;
  ASSERT_GT(before, 0);
  float total = 0;
  for (int step = 0; step < 100; ++step) total = count(instance, {});
  EXPECT_EQ(allocations, before);
  EXPECT_EQ(total, 99 * 6);
}

}  // namespace
}  // namespace gradplan::test
