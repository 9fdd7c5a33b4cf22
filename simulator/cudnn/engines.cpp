#include "simulator/cudnn/engines.h"

#include <algorithm>

namespace gradplan::simulator {
namespace {

enum Engine : uint8_t { atomics, greedy, converting, winograd, unbuildable, tensor_cores, plain };

using Notes = std::vector<cudnnBackendNumericalNote_t>;

Notes notes_of(int64_t engine) {
  switch (engine) {
    case atomics: return {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC};
    case converting: return {CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS};
    case winograd: return {CUDNN_NUMERICAL_NOTE_WINOGRAD};
    case tensor_cores: return {CUDNN_NUMERICAL_NOTE_TENSOR_CORE};
    default: return {};
  }
}

bool suits_tensor_cores(const Convolution& convolution) {
  return std::ranges::all_of(convolution.tensors, [](const Tensor& tensor) {
    return tensor.strides[1] == 1 && tensor.shape[1] * tensor.element_bytes() % 16 == 0 &&
           tensor.alignment >= 16;
  });
}

Descriptor config_of(const Descriptor& graph, int64_t number) {
  Descriptor engine{CUDNN_BACKEND_ENGINE_DESCRIPTOR, true, {}, graph.convolution, graph.context, number};
  Descriptor config = engine;
  config.type = CUDNN_BACKEND_ENGINECFG_DESCRIPTOR;
  engine.set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, Numbers{number});
  engine.set(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, notes_of(number));
  engine.set(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
             std::vector<cudnnBackendBehaviorNote_t>());
  const auto weight_bytes =
      static_cast<int64_t>(graph.convolution.value().tensors[Convolution::w].span_bytes());
  const int64_t workspace = number == greedy ? int64_t{1} << 40 : number == tensor_cores ? weight_bytes : 0;
  config.set_children(CUDNN_ATTR_ENGINECFG_ENGINE, {engine});
  config.set_children(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, {});
  config.set(CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, CUDNN_TYPE_INT64, Numbers{workspace});
  config.set(CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED, CUDNN_TYPE_INT32, std::vector<int32_t>{0});
  return config;
}

}  // namespace

std::vector<Descriptor> engine_configs(const Descriptor& graph, cudnnBackendHeurMode_t mode) {
  std::vector<Descriptor> configs;
  for (int64_t engine = mode == CUDNN_HEUR_MODE_FALLBACK ? plain : atomics; engine <= plain; ++engine) {
    if (engine != tensor_cores || suits_tensor_cores(graph.convolution.value()))
      configs.push_back(config_of(graph, engine));
  }
  return configs;
}

void build_engine(const Descriptor& config) {
  if (config.engine == unbuildable) throw Refusal(CUDA_ERROR_NOT_SUPPORTED);
}

void prepare_to_run(int64_t engine, Convolution& convolution) {
  require(engine != atomics, "the engine is not deterministic");
  require(engine != converting, "the engine rounds its inputs to 16 bits");
  require(engine != winograd, "the engine spreads a NaN beyond its window");
  convolution.rounds_to_tf32 = engine == tensor_cores;
}

}  // namespace gradplan::simulator
