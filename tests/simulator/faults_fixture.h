#pragma once

#include "tests/simulator/machine.h"

namespace gradplan::simulator {

/// Two neighbouring buffers of 256 bytes in one arena, then 256 bytes that nothing has written.
class Faults : public testing::Test {
 protected:
  void SetUp() override {
    arena_ = machine_.memory.allocate(768);
    machine_.memory.allocations().at(arena_).region.write(0, std::vector<std::byte>(512));
    second_ = arena_ + 256;
  }

  /// The fault's message, or nothing.
  std::string run(const std::string& body, const Launch& launch = shape(1, 64),
                  const std::string& ranges = "") {
    std::string text = kernel_with(body,
                                   ".shared .align 4 .b8 s[256]; .shared .align 4 .b8 next[256];"
                                   ".extern .shared .align 16 .b8 dynamic[]; .const .b32 c = 1;");
    if (!ranges.empty()) text += "// gradplan.arguments k " + ranges + "\n";
    try {
      machine_.run(text, "k", launch, {arena_, second_});
    } catch (const Fault& fault) {
      return fault.what();
    }
    return "";
  }

  void alias_arguments() { second_ = arena_; }

 private:
  Machine machine_;
  uint64_t arena_ = 0;
  uint64_t second_ = 0;
};

/// Puts the address of the thread's element of `s` in %r7, and that of its partner in the same warp in %r6.
inline const std::string kShared =
    "mov.u32 %r5, s; mad.lo.s32 %r7, %t, 4, %r5; xor.b32 %r6, %t, 1; mad.lo.s32 %r6, %r6, 4, %r5;";
inline const std::string kFirstThread = "setp.eq.s32 %p0, %t, 0;";

}  // namespace gradplan::simulator
