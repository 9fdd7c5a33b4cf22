#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/cpu/archs.h"
#include "codegen/cpu/code_blob.h"
#include "codegen/cuda/archs.h"
#include "support/error.h"

// What tests need to try generated code: on this CPU, or in the toolkit's assembler.
namespace gradplan::codegen {

inline std::vector<std::string> runnable_archs() {
  if (cpu::host_arch().starts_with("x86-64-v4")) return {"x86-64-v3", "x86-64-v4"};
  return {"x86-64-v3"};
}

/// A blob in executable memory.
class MappedBlob {
 public:
  explicit MappedBlob(cpu::CodeBlob blob)
      : blob_(std::move(blob)),
        base_(mmap(nullptr, blob_.bytes.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    internal_check(base_ != MAP_FAILED, "mmap failed");
    std::memcpy(base_, blob_.bytes.data(), blob_.bytes.size());
    internal_check(mprotect(base_, blob_.bytes.size(), PROT_READ | PROT_EXEC) == 0, "mprotect failed");
  }
  MappedBlob(const MappedBlob&) = delete;
  MappedBlob& operator=(const MappedBlob&) = delete;
  ~MappedBlob() { munmap(base_, blob_.bytes.size()); }

  template <class Signature>
  Signature* function(const std::string& name) const {
    return reinterpret_cast<Signature*>(static_cast<char*>(base_) + blob_.offsets.at(name));
  }

 private:
  cpu::CodeBlob blob_;
  void* base_;
};

/// Empty if the build found no CUDA toolkit.
constexpr std::string_view kPtxas = GRADPLAN_PTXAS;

inline bool ptxas_accepts(const std::string& ptx, const std::string& arch) {
  const std::string path = fmt::format("{}gradplan_{}.ptx", testing::TempDir(), getpid());
  std::FILE* file = std::fopen(path.c_str(), "w");
  internal_check(file != nullptr, "cannot write {}", path);
  std::fputs(ptx.c_str(), file);
  std::fclose(file);
  const std::string command =
      fmt::format("'{}' --warning-as-error -arch={} '{}' -o /dev/null", kPtxas, arch, path);
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
  std::remove(path.c_str());
  return status == 0;
}

}  // namespace gradplan::codegen
