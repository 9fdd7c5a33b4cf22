#pragma once

#include "passes/target_traits.h"
#include "support/compile_options.h"

namespace gradplan::passes {

/// What a pass may know besides its program.
struct Settings {
  Settings(const TargetTraits& target, CompileOptions asked = {})
      : traits(target), options(std::move(asked)), memory(target.effort_without_budget) {}

  TargetTraits traits;
  CompileOptions options;
  MemoryEffort memory;
};

}  // namespace gradplan::passes
