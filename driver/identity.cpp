#include "driver/identity.h"

#include <fmt/core.h>
#include <llvm-c/Core.h>

#include "source_hash.h"

namespace gradplan::driver {

std::string compiler_identity() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  LLVMGetVersion(&major, &minor, &patch);
  return fmt::format("{}-{}.{}.{}", GRADPLAN_SOURCE_HASH, major, minor, patch);
}

}  // namespace gradplan::driver
