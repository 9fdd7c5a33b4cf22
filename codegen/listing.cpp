#include "codegen/listing.h"

#include <fmt/format.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/raw_ostream.h>

#include <algorithm>

#include "codegen/kernel/identity.h"
#include "codegen/kernel/print.h"

namespace gradplan::codegen {
namespace {

/// Empty for a variant on one stream.
std::string stream_comment(const plan::Variant& variant, int64_t index) {
  if (std::ranges::none_of(variant.launches, &plan::Launch::stream)) return "";
  const plan::Launch& launch = variant.launches[index];
  return fmt::format("// launch {} on stream {}{}{}\n", index, launch.stream,
                     launch.waits.empty() ? "" : ", after ", fmt::join(launch.waits, ", "));
}

std::string kernels_text(const PlanBuilder::Unit& unit, const plan::Plan& plan) {
  std::string text = fmt::format("// entry {}\n", ir::quote(unit.entry));
  const auto entry = std::ranges::find(plan.entries, unit.entry, &plan::Entry::name);
  int64_t launch = 0;
  for (const Kernel& kernel : unit.program.kernels) {
    if (const std::optional<LoopMark> mark = kernel.mark()) {
      text += mark->opens ? fmt::format("repeat {} times\n", mark->trips) : "end repeat\n";
    } else if (kernel.is_pause()) {
      text += fmt::format("pause {}\n", ir::quote(kernel.stages[0].label));
    } else {
      text += stream_comment(entry->variants[unit.variant], launch++);
      text += print(unit.program, kernel,
                    kernel.has_code() ? plan.kernels[unit.kernel_numbers.at(&kernel)].name : "");
    }
  }
  return text;
}

}  // namespace

std::string listing(PlanBuilder& builder, const Target& target, Listing kind) {
  std::string text;
  if (kind == Listing::kernels) {
    for (const PlanBuilder::Unit& unit : builder.units())
      text += (text.empty() ? "" : "\n") + kernels_text(unit, builder.plan());
    return text;
  }
  const Backend backend = target.backend();
  const LeakedOnError<llvm::LLVMContext> context;
  const LeakedOnError module(backend.new_module(*context));
  for (size_t i = 0; i < builder.kernels().size(); ++i) {
    IsolatedKernel alone(*builder.kernels()[i].program, *builder.kernels()[i].kernel);
    target.emit(alone.program, alone.kernel, builder.plan().kernels[i].name, backend, *module);
  }
  backend.optimize(*module);
  if (kind == Listing::assembly) return backend.assembly(*module);
  llvm::raw_string_ostream stream(text);
  module->print(stream, nullptr);
  return text;
}

}  // namespace gradplan::codegen
