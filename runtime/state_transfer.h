#pragma once

#include "runtime/executor.h"

/// Moves a state's value, in row-major order, into or out of its slot a megabyte at a time. Only a slot on a
/// device that is not row-major is staged whole.
namespace gradplan::runtime {

void read_slot(Executor& executor, size_t index, const plan::StateSlot& slot, const ByteSink& sink);
void write_slot(Executor& executor, size_t index, const plan::StateSlot& slot,
                const io::ElementSource& source);

}  // namespace gradplan::runtime
