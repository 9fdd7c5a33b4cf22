#pragma once

#include <gtest/gtest.h>

#include <fstream>
#include <initializer_list>
#include <sstream>
#include <string>
#include <vector>

#include "simulator/fault.h"
#include "simulator/interpreter/launch.h"
#include "simulator/interpreter/module.h"
#include "simulator/ptx/parser.h"

namespace gradplan::simulator {

inline std::string read_text(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

/// A kernel `k(a, b)` around `body`, which starts on PTX line 2. It finds the pointers in %a and %b, its
/// thread in %t, its block in %block, and the addresses of the thread's own 4-byte elements in %at and %bt.
inline std::string kernel_with(const std::string& body, const std::string& declarations = "") {
  return ".version 7.8 .target sm_80 .address_size 64 " + declarations +
         " .visible .entry k(.param .u64 a, .param .u64 .ptr .global .align 4 b) {"
         " .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<8>, %t, %block; .reg .b64 %d<8>, %a, %b, %at, %bt;"
         " ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x;"
         " mad.wide.u32 %at, %t, 4, %a; mad.wide.u32 %bt, %t, 4, %b;\n" +
         body + "\n}\n";
}

inline testing::AssertionResult mentions(const std::string& text, std::initializer_list<std::string> parts) {
  for (const std::string& part : parts) {
    if (text.find(part) == std::string::npos) {
      return testing::AssertionFailure() << "'" << part << "' is not in '" << text << "'";
    }
  }
  return testing::AssertionSuccess();
}

/// The interpreter without the driver.
class Machine {
 public:
  DeviceMemory memory;

  template <class T>
  uint64_t upload(const std::vector<T>& values) {
    const uint64_t address = memory.allocate(values.size() * sizeof(T));
    memory.allocations().at(address).region.write(0, std::as_bytes(std::span(values)));
    return address;
  }

  template <class T>
  std::vector<T> download(uint64_t address) {
    const Region& region = memory.allocations().at(address).region;
    std::vector<T> values(region.size() / sizeof(T));
    region.read(0, std::as_writable_bytes(std::span(values)));
    return values;
  }

  void run(const std::string& text, const std::string& kernel, Launch launch,
           const std::vector<uint64_t>& pointers) {
    const Module module(ptx::parse(text), memory);
    const auto bytes = std::as_bytes(std::span(pointers));
    launch.parameters.assign(bytes.begin(), bytes.end());
    const Kernel* found = module.find_kernel(kernel);
    if (found == nullptr) throw std::invalid_argument("no kernel " + kernel);
    run_kernel(*found, launch, memory);
  }
};

inline Launch shape(uint32_t blocks, uint32_t threads, uint64_t dynamic_shared_bytes = 0) {
  return {{blocks, 1, 1}, {threads, 1, 1}, dynamic_shared_bytes};
}

}  // namespace gradplan::simulator
