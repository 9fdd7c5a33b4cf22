#include "simulator/cudnn/descriptor.h"

#include <algorithm>
#include <bit>
#include <set>

#include "simulator/cudnn/engines.h"

namespace gradplan::simulator {
namespace {

using Name = cudnnBackendAttributeName_t;

/// The attributes of one of the three operations.
struct Operation {
  cudnnBackendDescriptorType_t type;
  Convolution::Role made;
  std::array<Name, 3> tensors;  ///< By role.
  Name convolution;
  Name alpha;
  Name beta;
};

constexpr std::array kOperations{
    Operation{CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
              Convolution::y,
              {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
               CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
              CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
              CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
              CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    Operation{CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
              Convolution::x,
              {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    Operation{CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
              Convolution::w,
              {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA}};

const Operation* operation_of(cudnnBackendDescriptorType_t type) {
  const auto* found = std::ranges::find(kOperations, type, &Operation::type);
  return found != kOperations.end() ? found : nullptr;
}

Tensor tensor_of(const Descriptor& descriptor) {
  const auto type = descriptor.value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
  require(type == CUDNN_DATA_FLOAT || type == CUDNN_DATA_BFLOAT16 || type == CUDNN_DATA_HALF,
          CUDA_ERROR_NOT_SUPPORTED, "the tensor is not f32, bf16 or f16, the simulated types");
  Tensor tensor{descriptor.values<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS),
                descriptor.values<int64_t>(CUDNN_ATTR_TENSOR_STRIDES),
                type == CUDNN_DATA_FLOAT  ? Element::f32
                : type == CUDNN_DATA_HALF ? Element::f16
                                          : Element::bf16,
                descriptor.value<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID),
                descriptor.value<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)};
  require(tensor.shape.size() == tensor.strides.size() && !tensor.shape.empty() &&
              tensor.shape.size() <= CUDNN_DIM_MAX,
          "a tensor has {} dimensions and {} strides", tensor.shape.size(), tensor.strides.size());
  require(std::ranges::min(tensor.shape) > 0 && std::ranges::min(tensor.strides) > 0,
          "a tensor's dimensions and strides must be positive");
  require(std::has_single_bit(static_cast<uint64_t>(tensor.alignment)) &&
              tensor.alignment >= tensor.element_bytes(),
          "{} is no alignment for this tensor", tensor.alignment);
  return tensor;
}

void check_shapes(const Convolution& convolution, const Numbers& padding_after) {
  const auto& [x, w, y] = convolution.tensors;
  const size_t rank = convolution.stride.size() + 2;
  require(rank == 4 || rank == 5, CUDA_ERROR_NOT_SUPPORTED, "a convolution has two or three spatial axes");
  require(x.shape.size() == rank && w.shape.size() == rank && y.shape.size() == rank,
          "the tensors' ranks are not the convolution's");
  require(x.element == w.element && w.element == y.element, CUDA_ERROR_NOT_SUPPORTED,
          "the tensors must have one type");
  require(std::set{x.uid, w.uid, y.uid}.size() == 3, "two tensors have one id");
  require(x.shape[0] == y.shape[0] && w.shape[0] == y.shape[1] && x.shape[1] % w.shape[1] == 0 &&
              w.shape[0] % (x.shape[1] / w.shape[1]) == 0,
          "the batches or channels do not agree");
  int64_t weights = w.shape[0] * w.shape[1];
  for (size_t i = 0; i + 2 < rank; ++i) {
    require(std::min(convolution.stride[i], convolution.dilation[i]) > 0 &&
                std::min(convolution.padding[i], padding_after[i]) >= 0,
            "a stride, dilation or padding is out of range");
    const int64_t room = x.shape[2 + i] + convolution.padding[i] + padding_after[i] -
                         (w.shape[2 + i] - 1) * convolution.dilation[i] - 1;
    require(room >= 0 && y.shape[2 + i] == room / convolution.stride[i] + 1,
            "the output has the wrong size on axis {}", 2 + i);
    weights *= w.shape[2 + i];
  }
  require(w.span_bytes() == static_cast<uint64_t>(weights) * w.element_bytes(), CUDA_ERROR_NOT_SUPPORTED,
          "the filter is not packed");
}

Convolution convolution_of(const Descriptor& descriptor, const Operation& operation) {
  const Descriptor& geometry = descriptor.child(operation.convolution, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  require(geometry.value<cudnnDataType_t>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) == CUDNN_DATA_FLOAT &&
              geometry.value<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE) ==
                  CUDNN_CROSS_CORRELATION &&
              descriptor.value<float>(operation.alpha) == 1 && descriptor.value<float>(operation.beta) == 0,
          CUDA_ERROR_NOT_SUPPORTED, "only a plain cross-correlation that sums in f32 is simulated");
  const auto numbers = [&](Name name) {
    require(geometry.required(name).count == geometry.value<int64_t>(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS),
            "attribute {} needs a number for each spatial axis", static_cast<int>(name));
    return geometry.values<int64_t>(name);
  };
  Convolution convolution{.made = operation.made,
                          .stride = numbers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES),
                          .dilation = numbers(CUDNN_ATTR_CONVOLUTION_DILATIONS),
                          .padding = numbers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS)};
  for (size_t role = 0; role < 3; ++role)
    convolution.tensors.at(role) =
        tensor_of(descriptor.child(operation.tensors.at(role), CUDNN_BACKEND_TENSOR_DESCRIPTOR));
  check_shapes(convolution, numbers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS));
  return convolution;
}

void finalize_graph(Descriptor& graph) {
  const auto& operations = graph.required(CUDNN_ATTR_OPERATIONGRAPH_OPS).children;
  require(operations.size() == 1 && operation_of(operations[0]->type) != nullptr, CUDA_ERROR_NOT_SUPPORTED,
          "only a graph of one convolution is simulated");
  graph.convolution = operations[0]->convolution;
  graph.context =
      Dnn::instance().handles[graph.value<cudnnHandle_t>(CUDNN_ATTR_OPERATIONGRAPH_HANDLE)].context;
}

void finalize_heuristic(Descriptor& heuristic) {
  const Descriptor& graph =
      heuristic.child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  if (Settings::current().flaw == Flaw::refuses) throw Refusal(CUDA_ERROR_NOT_SUPPORTED);
  heuristic.set_children(
      CUDNN_ATTR_ENGINEHEUR_RESULTS,
      engine_configs(graph, heuristic.value<cudnnBackendHeurMode_t>(CUDNN_ATTR_ENGINEHEUR_MODE)));
}

void finalize_plan(Descriptor& plan) {
  const Descriptor& config =
      plan.child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  build_engine(config);
  std::tie(plan.convolution, plan.context, plan.engine) =
      std::tie(config.convolution, config.context, config.engine);
  plan.attributes[CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE] =
      config.required(CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE);
}

}  // namespace

// Never destroyed, like the driver.
Dnn& Dnn::instance() {
  static auto* dnn = new Dnn;
  return *dnn;
}

const Descriptor& Descriptor::child(cudnnBackendAttributeName_t name,
                                    cudnnBackendDescriptorType_t wanted) const {
  const auto& children = required(name).children;
  require(children.size() == 1 && children[0]->type == wanted, "attribute {} takes one descriptor of type {}",
          static_cast<int>(name), static_cast<int>(wanted));
  return *children[0];
}

void Descriptor::set_children(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& items) {
  Attribute& attribute = attributes[name] = {CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(items)};
  for (const Descriptor& item : items) attribute.children.push_back(std::make_shared<const Descriptor>(item));
}

cudnnBackendAttributeType_t type_of_attribute(cudnnBackendDescriptorType_t descriptor,
                                              cudnnBackendAttributeName_t name) {
  static const std::map<cudnnBackendDescriptorType_t, std::map<Name, cudnnBackendAttributeType_t>> known{
      {CUDNN_BACKEND_TENSOR_DESCRIPTOR,
       {{CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE},
        {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64}}},
      {CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
       {{CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE},
        {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE},
        {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64}}},
      {CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
       {{CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR},
        {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE}}},
      {CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
       {{CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR},
        {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE}}},
      {CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
       {{CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR}}},
      {CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
       {{CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR},
        {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR},
        {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64}}}};
  if (const Operation* operation = operation_of(descriptor)) {
    if (name == operation->alpha || name == operation->beta) return CUDNN_TYPE_FLOAT;
    if (name == operation->convolution || std::ranges::count(operation->tensors, name) > 0)
      return CUDNN_TYPE_BACKEND_DESCRIPTOR;
  }
  require(known.contains(descriptor) && known.at(descriptor).contains(name), CUDA_ERROR_NOT_SUPPORTED,
          "attribute {} of descriptor type {} is not simulated", static_cast<int>(name),
          static_cast<int>(descriptor));
  return known.at(descriptor).at(name);
}

void finalize(Descriptor& descriptor) {
  require(!descriptor.is_final, "the descriptor is finalized already");
  switch (descriptor.type) {
    case CUDNN_BACKEND_TENSOR_DESCRIPTOR: tensor_of(descriptor); break;
    case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR: finalize_graph(descriptor); break;
    case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR: finalize_heuristic(descriptor); break;
    case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: finalize_plan(descriptor); break;
    default:
      if (const Operation* operation = operation_of(descriptor.type))
        descriptor.convolution = convolution_of(descriptor, *operation);
  }
  descriptor.is_final = true;
}

}  // namespace gradplan::simulator
