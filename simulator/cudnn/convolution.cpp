#include "simulator/cudnn/convolution.h"

#include <functional>
#include <numeric>

#include "simulator/driver/settings.h"
#include "simulator/fault.h"
#include "simulator/instructions/float_bits.h"

namespace gradplan::simulator {
namespace {

int64_t positions_in(const Tensor& tensor) {
  return std::accumulate(tensor.shape.begin() + 2, tensor.shape.end(), int64_t{1}, std::multiplies<>());
}

/// Gives `visit` each element's offset in its region, with the channels innermost.
template <class Visit>
void for_each_element(const Tensor& tensor, Visit visit) {
  const int64_t positions = positions_in(tensor);
  for (int64_t row = 0; row < tensor.shape[0] * positions; ++row) {
    int64_t start = row / positions * tensor.strides[0];
    int64_t rest = row;
    for (size_t axis = tensor.shape.size() - 1; axis >= 2; rest /= tensor.shape[axis--])
      start += rest % tensor.shape[axis] * tensor.strides[axis];
    for (int64_t channel = 0; channel < tensor.shape[1]; ++channel)
      visit(tensor.place.offset + (start + channel * tensor.strides[1]) * tensor.element_bytes());
  }
}

std::vector<float> gather(const Tensor& tensor, bool rounds_to_tf32) {
  std::vector<float> values;
  for_each_element(tensor, [&](uint64_t offset) {
    if (!holds_element(*tensor.place.region, offset, tensor.element)) {
      fault(FaultKind::uninitialised,
            "cudnnBackendExecute: offset {} of tensor {} was never written, or is also the result or the "
            "workspace",
            offset - tensor.place.offset, tensor.uid);
    }
    const float value = load_element(*tensor.place.region, offset, tensor.element);
    values.push_back(rounds_to_tf32 ? std::bit_cast<float>(round_to_tf32(std::bit_cast<uint32_t>(value)))
                                    : value);
  });
  return values;
}

/// The position in x that a position of y reads through a tap, or -1 in the padding.
int64_t source_of(const Convolution& convolution, int64_t position, int64_t tap) {
  const auto& [x, w, y] = convolution.tensors;
  int64_t source = 0;
  int64_t step = 1;
  for (size_t axis = x.shape.size() - 1; axis >= 2; --axis) {
    const int64_t at = position % y.shape[axis] * convolution.stride[axis - 2] +
                       tap % w.shape[axis] * convolution.dilation[axis - 2] - convolution.padding[axis - 2];
    if (at < 0 || at >= x.shape[axis]) return -1;
    source += at * step;
    step *= x.shape[axis];
    position /= y.shape[axis];
    tap /= w.shape[axis];
  }
  return source;
}

void accumulate(const Convolution& convolution, std::array<std::vector<float>, 3>& values) {
  const auto& [x, w, y] = convolution.tensors;
  const int64_t inputs = w.shape[1];
  const int64_t outputs = w.shape[0] / (x.shape[1] / inputs);  // Of one group.
  const int64_t taps = positions_in(w);
  const int64_t positions = positions_in(y);
  for (int64_t row = 0; row < y.shape[0] * positions; ++row) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t source = source_of(convolution, row % positions, tap);
      const int64_t source_row = row / positions * positions_in(x) + source;
      for (int64_t k = 0; k < w.shape[0] && source >= 0; ++k) {
        float* image = &values[Convolution::x][source_row * x.shape[1] + k / outputs * inputs];
        float* weight = &values[Convolution::w][(k * taps + tap) * inputs];
        float& output = values[Convolution::y][row * y.shape[1] + k];
        if (convolution.made == Convolution::y) {
          output += std::transform_reduce(image, image + inputs, weight, 0.0F);
          continue;
        }
        const auto [sums, factors] =
            convolution.made == Convolution::x ? std::pair(image, weight) : std::pair(weight, image);
        const float scale = output;
        for (int64_t c = 0; c < inputs; ++c) sums[c] += scale * factors[c];
      }
    }
  }
}

}  // namespace

uint64_t Tensor::span_bytes() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return (last + 1) * element_bytes();
}

// The outputs are poisoned before the inputs are read, which finds each overlap exactly.
void run_convolution(const Convolution& convolution) {
  const auto scribble = [&] {
    if (convolution.workspace_bytes != 0)
      convolution.workspace.region->poison(convolution.workspace.offset, convolution.workspace_bytes);
  };
  const Tensor& result = convolution.tensors.at(convolution.made);
  Region& output = *result.place.region;
  scribble();
  for_each_element(result, [&](uint64_t offset) { output.poison(offset, result.element_bytes()); });
  std::array<std::vector<float>, 3> values;
  for (size_t role = 0; role < values.size(); ++role) {
    values.at(role) = role == convolution.made
                          ? std::vector<float>(result.shape[0] * result.shape[1] * positions_in(result))
                          : gather(convolution.tensors.at(role), convolution.rounds_to_tf32);
  }
  accumulate(convolution, values);
  uint64_t count = 0;
  for_each_element(result, [&](uint64_t offset) {
    if (holds_element(output, offset, result.element))
      fault(FaultKind::race, "cudnnBackendExecute: the elements of the result overlap");
    const float value = values.at(convolution.made)[count];
    store_element(output, offset, result.element, convolution.is_wrong ? spoiled(value, count) : value);
    ++count;
  });
  scribble();
  if (convolution.workspace.region == &output) gather(result, false);
}

}  // namespace gradplan::simulator
