#include "codegen/cuda/link_ptx.h"

#include <algorithm>
#include <array>
#include <set>
#include <sstream>

#include "codegen/target.h"

namespace gradplan::codegen::cuda {
namespace {

/// These concern the whole module, and may appear only once.
bool is_module_directive(std::string_view line) {
  return std::ranges::any_of(std::array{".version ", ".target ", ".address_size ", ".extern "},
                             [&](const char* directive) { return line.starts_with(directive); });
}

}  // namespace

std::string link_ptx(std::span<const std::string> modules, std::span<const plan::Kernel> kernels) {
  std::string linked;
  std::set<std::string> directives;
  for (size_t i = 0; i < modules.size(); ++i) {
    std::istringstream lines(modules[i]);
    for (std::string line; std::getline(lines, line);) {
      if (is_module_directive(line) && !directives.insert(line).second) continue;
      for (size_t at = 0; (at = line.find(kKernelSymbol, at)) != std::string::npos; ++at)
        line.replace(at, kKernelSymbol.size(), kernels[i].name);
      linked += line + '\n';
    }
  }
  return linked;
}

}  // namespace gradplan::codegen::cuda
