#pragma once

#include "simulator/driver/context.h"

/// How the stand-ins for cuBLASLt and cuDNN act out Settings::flaw.
namespace gradplan::simulator {

/// Queues a library's work, or does what the flaw does instead.
void enqueue_library_work(Context& context, CUstream stream, Stream::Work work, Footprint footprint);

}  // namespace gradplan::simulator
