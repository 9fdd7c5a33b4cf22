#pragma once

#include "codegen/cuda/streams/tasks.h"
#include "plan/plan.h"

/// Which launches must not overlap. There is a task for each of the variant's launches. One trip of a loop
/// stands for all, since trips do not overlap.
namespace gradplan::codegen {

/// Orders every two launches that touch one buffer, unless both only read.
void add_data_hazards(const plan::Variant& variant, std::span<Task> tasks);

/// Orders each arena buffer's first write after every use of the buffers that had its bytes before. It builds
/// on the data hazards.
void add_reuse_hazards(const plan::Variant& variant, std::span<Task> tasks);

}  // namespace gradplan::codegen
