// The only file that includes cudnn-frontend, which takes long to compile.

#include "runtime/cuda/cudnn/session.h"

#include <cudnn_frontend.h>

#include <set>

namespace cudnn_frontend {
void* cudnn_dlhandle = nullptr;  // NOLINT(misc-use-internal-linkage): its headers declare this
}  // namespace cudnn_frontend

namespace gradplan::runtime::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Result = plan::LibraryConvolution::Result;

constexpr size_t kOldestVersion = 90200;  // It tells an engine's workspace before the engine is built.
constexpr int64_t kAlignment = 16;

fe::DataType_t type_of(DType dtype) {
  return dtype == DType::bf16  ? fe::DataType_t::BFLOAT16
         : dtype == DType::f16 ? fe::DataType_t::HALF
                               : fe::DataType_t::FLOAT;
}

int64_t uid_of(size_t argument) { return static_cast<int64_t>(argument) + 1; }

void check(const fe::error_t& outcome) {
  if (outcome.code != fe::error_code_t::OK) throw std::runtime_error(outcome.err_msg);
}

template <class Attributes>
Attributes with_geometry(const plan::LibraryConvolution& convolution) {
  Attributes attributes;
  attributes.set_pre_padding(convolution.padding_before)
      .set_post_padding(convolution.padding_after)
      .set_stride(convolution.stride)
      .set_dilation(convolution.dilation);
  return attributes;
}

/// Throws if the frontend or the library refuses it. `handle` may be null.
std::shared_ptr<Graph> describe(const plan::LibraryConvolution& convolution, DType dtype,
                                cudnnHandle_t handle) {
  auto graph = std::make_shared<Graph>();
  graph->set_io_data_type(type_of(dtype)).set_compute_data_type(fe::DataType_t::FLOAT);
  const auto as_argument = [&](fe::graph::Tensor_attributes& tensor, size_t argument) -> auto& {
    const plan::View& view = *convolution.views().at(argument);
    return tensor.set_dim(view.shape)
        .set_stride(view.strides)
        .set_uid(uid_of(argument))
        .set_alignment(kAlignment);
  };
  std::array<fe::graph::Tensor_attributes, 2> operands;
  const auto first = graph->tensor(as_argument(operands[0], 0));
  const auto second = graph->tensor(as_argument(operands[1], 1));
  const auto result =
      convolution.result == Result::output
          ? graph->conv_fprop(first, second, with_geometry<fe::graph::Conv_fprop_attributes>(convolution))
      : convolution.result == Result::image
          ? graph->conv_dgrad(second, first, with_geometry<fe::graph::Conv_dgrad_attributes>(convolution))
          : graph->conv_wgrad(second, first, with_geometry<fe::graph::Conv_wgrad_attributes>(convolution));
  as_argument(*result, 2).set_output(true);
  check(graph->validate());
  check(graph->build_operation_graph(handle));
  return graph;
}

/// Winograd's method and Fourier transforms would spread a NaN beyond its window.
std::vector<fe::NumericalNote_t> barred_notes(DType dtype, bool allows_tf32) {
  using enum fe::NumericalNote_t;
  std::vector notes{NONDETERMINISTIC, DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION, WINOGRAD, FFT};
  if (dtype == DType::f32 && !allows_tf32) notes.push_back(TENSOR_CORE);
  return notes;
}

class Session final : public DnnSession {
 public:
  explicit Session(cudnnHandle_t handle) : handle_(handle) {}
  ~Session() override { fe::detail::destroy_handle(handle_); }

  size_t version() const override { return fe::detail::get_backend_version(); }

  AlgorithmSource algorithms(const plan::LibraryConvolution& convolution,
                             std::span<const LibraryArgument> arguments) const override {
    const DType dtype = arguments[0].dtype;
    std::array<int64_t, 3> offsets{};
    for (size_t i = 0; i < offsets.size(); ++i)
      offsets.at(i) = convolution.views().at(i)->offset * (is_narrow(dtype) ? 2 : 4);
    std::shared_ptr<Graph> graph;
    try {
      graph = describe(convolution, dtype, handle_);
      check(graph->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
      graph->deselect_numeric_notes(barred_notes(dtype, convolution.allows_tf32));
      graph->deselect_workspace_greater_than(arguments[3].bytes);
    } catch (const std::exception&) {
      graph = nullptr;
    }
    return [=, this, room = arguments[3].bytes, next = int64_t{0},
            seen = std::set<std::string>()]() mutable -> std::optional<Algorithm> {
      while (graph && next < graph->get_execution_plan_count()) {
        std::optional<Algorithm> built = build(graph, next++, offsets, room);
        if (built && seen.insert(built->name).second) return built;
      }
      return std::nullopt;
    };
  }

 private:
  std::optional<Algorithm> build(const std::shared_ptr<Graph>& graph, int64_t index,
                                 std::array<int64_t, 3> offsets, int64_t room) const {
    Algorithm algorithm;
    try {
      check(graph->build_plan_at_index(index));
      check(graph->get_plan_name_at_index(index, algorithm.name));
      int64_t needed = 0;
      check(graph->get_workspace_size_plan_at_index(index, needed));
      if (needed > room) return std::nullopt;
    } catch (const std::exception&) {
      return std::nullopt;
    }
    algorithm.queue = [=, handle = handle_](std::span<void* const> arguments, CUstream stream) {
      std::unordered_map<int64_t, void*> addresses;
      for (size_t i = 0; i < offsets.size(); ++i)
        addresses[uid_of(i)] = static_cast<std::byte*>(arguments[i]) + offsets.at(i);
      return fe::detail::set_stream(handle, stream) == CUDNN_STATUS_SUCCESS &&
             graph->execute_plan_at_index(handle, addresses, arguments[3], index).is_good();
    };
    return algorithm;
  }

  cudnnHandle_t handle_;
};

}  // namespace

DnnSession* gradplan_open_dnn_session(void* library) {
  if (fe::cudnn_dlhandle != nullptr && fe::cudnn_dlhandle != library) return nullptr;
  if (dlsym(library, "cudnnBackendExecute") == nullptr) return nullptr;
  fe::cudnn_dlhandle = library;
  cudnnHandle_t handle = nullptr;
  try {
    if (fe::detail::get_backend_version() < kOldestVersion ||
        fe::detail::create_handle(&handle) != CUDNN_STATUS_SUCCESS)
      return nullptr;
  } catch (const std::exception&) {
    return nullptr;
  }
  return new Session(handle);
}

const char* gradplan_check_convolution(void* library, const plan::LibraryConvolution* convolution,
                                       DType dtype) {
  thread_local std::string fault;
  fe::cudnn_dlhandle = library;
  try {
    describe(*convolution, dtype, nullptr);
    fault.clear();
  } catch (const std::exception& error) {
    fault = std::string("refused: ") + error.what();
  }
  return fault.c_str();
}

}  // namespace gradplan::runtime::cuda
