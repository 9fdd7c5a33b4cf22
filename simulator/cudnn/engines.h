#pragma once

#include "simulator/cudnn/descriptor.h"

namespace gradplan::simulator {

/// The finalized configurations that a heuristic lists. The first few are ones that a program must pass over.
std::vector<Descriptor> engine_configs(const Descriptor& graph, cudnnBackendHeurMode_t mode);

/// Throws a Refusal for an engine that the heuristic lists and that yet cannot be built.
void build_engine(const Descriptor& config);

/// Sets the convolution's rounding, and throws a Misuse for an engine that must never run.
void prepare_to_run(int64_t engine, Convolution& convolution);

}  // namespace gradplan::simulator
