#pragma once

#include "codegen/kernel/kernel.h"

/// The two ways in which a stage joins a kernel. Each gives the new kernel, with the grid axes that still
/// keep its tiles independent, and does not judge whether that is a gain.
namespace gradplan::codegen {

/// `stage` as the kernel's last stage.
Kernel append_stage(const Kernel& kernel, const Stage& stage);

/// `stage` within the loops of one of the kernel's stages, where it takes that stage's values from registers
/// and shares its loads. Nothing if no stage has the same points.
std::optional<Kernel> share_loops(Program& program, const Kernel& kernel, const Stage& stage);

}  // namespace gradplan::codegen
