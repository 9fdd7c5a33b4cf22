// The backend API, as far as cudnn-frontend uses it for a convolution.

#include <algorithm>
#include <bit>

#include "simulator/cudnn/engines.h"
#include "simulator/driver/flaws.h"

using namespace gradplan::simulator;

namespace {

constexpr uint64_t kWorkspaceAlignment = 128;

/// The driver's api_call, with cuDNN's status codes.
cudnnStatus_t dnn_call(const char* name, const std::function<void(Dnn&)>& body) noexcept {
  switch (api_call(name, [&] { body(Dnn::instance()); })) {
    case CUDA_SUCCESS: return CUDNN_STATUS_SUCCESS;
    case CUDA_ERROR_INVALID_VALUE:
    case CUDA_ERROR_INVALID_HANDLE: return CUDNN_STATUS_BAD_PARAM;
    case CUDA_ERROR_NOT_INITIALIZED:
    case CUDA_ERROR_INVALID_CONTEXT: return CUDNN_STATUS_NOT_INITIALIZED;
    case CUDA_ERROR_NOT_SUPPORTED: return CUDNN_STATUS_NOT_SUPPORTED;
    default: return CUDNN_STATUS_EXECUTION_FAILED;
  }
}

size_t size_of(cudnnBackendAttributeType_t type) {
  return type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE ? 8 : 4;
}

const Descriptor& finalized(Dnn& dnn, cudnnBackendDescriptor_t handle) {
  require(dnn.descriptors[handle].is_final, "the descriptor is not finalized");
  return dnn.descriptors[handle];
}

void locate(Tensor& tensor, const Descriptor& pack, Context& context) {
  const Numbers uids = pack.values<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const std::vector<uint64_t> addresses = pack.values<uint64_t>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  require(uids.size() == addresses.size() && std::ranges::count(uids, tensor.uid) == 1,
          "the variant pack needs one pointer for tensor {}", tensor.uid);
  const uint64_t address = addresses[std::ranges::find(uids, tensor.uid) - uids.begin()];
  require(address % tensor.alignment == 0, "tensor {} is at {:#x}, but is declared to be aligned to {} bytes",
          tensor.uid, address, tensor.alignment);
  tensor.place = context.memory.locate(address, tensor.span_bytes(), "a tensor");
}

}  // namespace

size_t cudnnGetVersion() { return CUDNN_VERSION + Settings::current().library_patch(); }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == CUDNN_STATUS_SUCCESS ? "CUDNN_STATUS_SUCCESS" : "a failure";
}

void cudnnGetLastErrorString(char* message, size_t size) {
  if (size > 0) *message = '\0';
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return dnn_call(__func__, [&](Dnn& dnn) {
    Context& context = Driver::instance().current_context();
    context.require_no_capture();
    dereference(handle) = dnn.handles.add({&context});
  });
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return dnn_call(__func__, [&](Dnn& dnn) { dnn.handles.remove(handle); });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return dnn_call(__func__, [&](Dnn& dnn) { dnn.handles[handle].stream = stream; });
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  return dnn_call(__func__, [&](Dnn& dnn) { dereference(stream) = dnn.handles[handle].stream; });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  return dnn_call(__func__, [&](Dnn& dnn) { dereference(descriptor) = dnn.descriptors.add({type}); });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return dnn_call(__func__, [&](Dnn& dnn) { dnn.descriptors.remove(descriptor); });
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  return dnn_call(__func__, [&](Dnn& dnn) { finalize(dnn.descriptors[descriptor]); });
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* elements) {
  return dnn_call(__func__, [&](Dnn& dnn) {
    Descriptor& descriptor = dnn.descriptors[handle];
    require(!descriptor.is_final, "the descriptor is finalized already");
    require(type == type_of_attribute(descriptor.type, name), "attribute {} has another type",
            static_cast<int>(name));
    require(count > 0 && elements != nullptr, "attribute {} is given no elements", static_cast<int>(name));
    if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      const auto* bytes = static_cast<const std::byte*>(elements);
      descriptor.attributes[name] = {type, count, {bytes, bytes + count * size_of(type)}};
      return;
    }
    std::vector<Descriptor> children;
    for (cudnnBackendDescriptor_t child :
         std::span(static_cast<const cudnnBackendDescriptor_t*>(elements), count))
      children.push_back(finalized(dnn, child));
    descriptor.set_children(name, children);
  });
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* count,
                                       void* elements) {
  return dnn_call(__func__, [&](Dnn& dnn) {
    const Descriptor::Attribute& attribute = finalized(dnn, handle).required(name);
    require(type == attribute.type, "attribute {} has another type", static_cast<int>(name));
    const int64_t given = elements != nullptr ? std::min(room, attribute.count) : 0;
    if (count != nullptr) *count = elements != nullptr ? given : attribute.count;
    if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      std::copy_n(attribute.bytes.begin(), given * size_of(type), static_cast<std::byte*>(elements));
      return;
    }
    for (int64_t i = 0; i < given; ++i) {
      Descriptor& target = dnn.descriptors[static_cast<cudnnBackendDescriptor_t*>(elements)[i]];
      require(target.type == attribute.children[i]->type, "attribute {} needs descriptors of another type",
              static_cast<int>(name));
      target = *attribute.children[i];
    }
  });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan_handle,
                                  cudnnBackendDescriptor_t pack_handle) {
  return dnn_call(__func__, [&](Dnn& dnn) {
    Driver::instance().check_sticky_error();
    Context& context = Driver::instance().current_context();
    const Descriptor& plan = finalized(dnn, plan_handle);
    const Descriptor& pack = finalized(dnn, pack_handle);
    require(plan.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR &&
                pack.type == CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            "it takes an execution plan and a variant pack");
    require(dnn.handles[handle].context == &context && plan.context == &context,
            "the handle or the plan was created in another context");
    Convolution convolution = plan.convolution.value();
    prepare_to_run(plan.engine, convolution);
    convolution.rounds_to_tf32 |= Settings::current().flaw == Flaw::imprecise;
    convolution.is_wrong = Settings::current().flaw == Flaw::wrong;
    Footprint footprint{"cudnnBackendExecute"};
    for (Tensor& tensor : convolution.tensors) {
      locate(tensor, pack, context);
      const bool is_made = &tensor == &convolution.tensors.at(convolution.made);
      footprint.touches.push_back((is_made ? writing : reading)(tensor.place, tensor.span_bytes()));
    }
    convolution.workspace_bytes = plan.value<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
    if (convolution.workspace_bytes != 0) {
      const auto address = pack.value<uint64_t>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
      require(address % kWorkspaceAlignment == 0, "the workspace is not aligned to {} bytes",
              kWorkspaceAlignment);
      convolution.workspace = context.memory.locate(address, convolution.workspace_bytes, "the workspace");
      footprint.touches.push_back(writing(convolution.workspace, convolution.workspace_bytes));
    }
    enqueue_library_work(
        context, dnn.handles[handle].stream, [convolution] { run_convolution(convolution); },
        std::move(footprint));
  });
}
