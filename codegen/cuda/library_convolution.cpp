#include "codegen/cuda/library_convolution.h"

#include <algorithm>
#include <ranges>

#include "codegen/cuda/block_product.h"
#include "codegen/kernel/convolution_form.h"
#include "codegen/kernel/loops.h"
#include "ir/axes.h"

namespace gradplan::codegen::cuda {
namespace {

using plan::View;
using Result = plan::LibraryConvolution::Result;

ir::Ints channels_last(int64_t rank) {
  ir::Ints layout = ir::other_axes(rank, {1});
  layout.push_back(1);
  return layout;
}

/// cuDNN has no convolution along one axis, so such tensors get a second, of one position. It also tells
/// layouts apart by strides, so each axis of one position takes the stride that it would have with more.
View as_cudnn_wants(View view) {
  if (view.shape.size() == 3) {
    view.shape.insert(view.shape.begin() + 2, 1);
    view.strides.insert(view.strides.begin() + 2, 0);
  }
  const auto rank = std::ssize(view.shape);
  const ir::Ints layout =
      view.shape[1] == 1 || view.strides[1] == 1 ? channels_last(rank) : ir::axis_range(0, rank);
  int64_t next = 1;
  for (const int64_t axis : std::views::reverse(layout)) {
    if (view.shape[axis] == 1) view.strides[axis] = next;
    next = view.strides[axis] * view.shape[axis];
  }
  return view;
}

/// Whether it is channels-first or channels-last. A weight may not have gaps.
bool has_known_layout(const View& view, bool may_have_gaps) {
  const auto rank = std::ssize(view.shape);
  return std::ranges::any_of(std::array{channels_last(rank), ir::axis_range(0, rank)},
                             [&](const ir::Ints& layout) {
                               int64_t next = 1;
                               for (const int64_t axis : std::views::reverse(layout)) {
                                 const bool is_loose = may_have_gaps && axis != layout.back();
                                 if (view.strides[axis] < next || (view.strides[axis] > next && !is_loose))
                                   return false;
                                 next = view.strides[axis] * view.shape[axis];
                               }
                               return true;
                             });
}

std::optional<View> view_of(Program& program, const Expr* load, const Shape& shape) {
  if (load->kind != Expr::Kind::load || load->guard() != nullptr) return std::nullopt;
  const Index address = program.address(load);
  if (!address.is_affine() || address.constant * byte_size(load->dtype) % kVectorBytes != 0)
    return std::nullopt;
  View view{address.constant, shape};
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis)
    view.strides.push_back(stride_along(address, axis).value_or(0));
  return as_cudnn_wants(std::move(view));
}

/// Says whether the padding after each axis is one that cuDNN can be told: none is negative.
bool set_geometry(plan::LibraryConvolution& convolution, ir::ConvGeometry geometry) {
  if (geometry.stride.size() == 1) {
    geometry.stride.insert(geometry.stride.begin(), 1);
    geometry.dilation.insert(geometry.dilation.begin(), 1);
    geometry.padding.insert(geometry.padding.begin(), 0);
  }
  for (size_t i = 0; i < geometry.stride.size(); ++i) {
    const int64_t before = geometry.padding[i];
    const int64_t least = (convolution.output.shape[2 + i] - 1) * geometry.stride[i] +
                          (convolution.weight.shape[2 + i] - 1) * geometry.dilation[i] + 1 -
                          convolution.image.shape[2 + i] - before;
    // Most engines want the same padding on both sides.
    const int64_t after = std::clamp(before, least, least + geometry.stride[i] - 1);
    if (std::min(before, after) < 0 ||
        std::max({before, after, geometry.stride[i], geometry.dilation[i]}) > INT32_MAX)
      return false;
    convolution.padding_after.push_back(after);
  }
  convolution.stride = geometry.stride;
  convolution.dilation = geometry.dilation;
  convolution.padding_before = geometry.padding;
  return true;
}

}  // namespace

std::optional<LibraryOffer> offer_convolution(Program& program, const Stage& contraction,
                                              const Machine& machine) {
  const ConvolutionForm* form = contraction.as<Contraction>()->form.get();
  const Store& store = contraction.stores[0];
  if (form == nullptr || store.value->dtype != DType::f32) return std::nullopt;
  const Shape& shape = form->shapes[2];
  const auto rank = std::ssize(shape);
  const auto is_too_large = [](const Shape& each) { return element_count(each) > INT32_MAX; };
  if (rank < 3 || rank > 5 || program.buffers[store.buffer].type.shape != shape ||
      std::ranges::any_of(form->shapes, is_too_large))
    return std::nullopt;

  std::array loads{load_of(form->elements[0]), load_of(form->elements[1])};
  const std::optional<View> first = view_of(program, loads[0], form->shapes[0]);
  const std::optional<View> second = view_of(program, loads[1], form->shapes[1]);
  if (!first || !second ||
      std::minmax(loads[0]->number, loads[1]->number) !=
          std::minmax(factor_of(contraction, 0)->number, factor_of(contraction, 1)->number))
    return std::nullopt;
  const ir::Ints strides = strides_in_layout(shape, channels_last(rank));
  const View made = as_cudnn_wants({0, shape, strides});
  plan::LibraryConvolution convolution{Result::output, *first, *second, made};
  if (form->op == &ir::kConvWeightGrad) convolution = {Result::weight, *first, made, *second};
  if (form->op == &ir::kConvInputGrad) {
    convolution = {Result::image, made, *second, *first};
    std::swap(loads[0], loads[1]);
  }
  const Precision precision = machine.precision_of(loads[0]->dtype, true);
  convolution.allows_tf32 = precision == Precision::tf32;
  if (!has_known_layout(convolution.image, true) || !has_known_layout(convolution.weight, false) ||
      !has_known_layout(convolution.output, true) || !set_geometry(convolution, form->geometry))
    return std::nullopt;

  // On tensor cores, the library would first copy any other tensor.
  const bool suits_tensor_cores = std::ranges::all_of(convolution.views(), [&](const View* view) {
    return view->strides[1] == 1 && view->shape[1] * byte_size(loads[0]->dtype) % kVectorBytes == 0;
  });
  LibraryOffer offer{.call = {.operation = convolution,
                              .arguments = {{loads[0]->number}, {loads[1]->number}},
                              .is_preferred = suits_tensor_cores || precision == Precision::f32},
                     .gain = library_gain(program, contraction, machine)};
  const Index address = program.pool.dot(store.indices, strides);
  if (!address.is_affine()) return std::nullopt;
  for (int64_t axis = 0; axis < std::ssize(contraction.axes); ++axis)
    offer.result_strides.push_back(stride_along(address, axis).value_or(0));
  return offer;
}

}  // namespace gradplan::codegen::cuda
