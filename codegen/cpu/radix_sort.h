#pragma once

#include "codegen/llvm/point_emitter.h"

/// A sort of a whole line by the digits of its keys, in time linear in its length.
namespace gradplan::codegen::cpu {

/// Gives each of the kernel's sorts that is faster that way a second store, which is the room that it needs.
void add_room_for_radix_sorts(Program& program, Kernel& kernel);

inline bool is_radix_sort(const Stage& stage) { return stage.is<Sort>() && stage.stores.size() > 1; }

/// Sorts the line through `point`.
void emit_radix_sort(TileContext& context, const Stage& sort, const Point& point);

}  // namespace gradplan::codegen::cpu
