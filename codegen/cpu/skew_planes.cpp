#include "codegen/cpu/skew_planes.h"

#include <algorithm>
#include <map>

#include "codegen/cpu/machine.h"

namespace gradplan::codegen::cpu {
namespace {

constexpr size_t kManyPlanes = 16;
constexpr int64_t kCriticalBytes = 512;

using Places = std::vector<const Indices*>;

/// The planes are two neighbouring axes, on which each of `places` has a fixed position.
void skew(Buffer& buffer, const Places& places) {
  const int64_t size = byte_size(buffer.type.dtype);
  ir::Ints layout = buffer.layout();
  std::erase_if(layout, [&](int64_t axis) { return buffer.type.shape[axis] == 1; });
  const auto is_plane = [&](int64_t axis) {
    return std::ranges::all_of(places, [&](const Indices* at) { return (*at)[axis].terms.empty(); }) &&
           std::ranges::any_of(places, [&](const Indices* at) {
             return (*at)[axis].constant != (*places[0])[axis].constant;
           });
  };
  for (size_t i = 1; i < layout.size(); ++i) {
    const int64_t stride = buffer.strides[layout[i]];
    if (!is_plane(layout[i - 1]) || !is_plane(layout[i]) || stride * size % kCriticalBytes != 0) continue;
    for (const int64_t axis : std::span(layout).first(i + 1))
      buffer.strides[axis] = buffer.strides[axis] / stride * (stride + kCacheLineBytes / size);
    return;
  }
}

}  // namespace

void skew_planes(Program& program) {
  std::map<BufferId, Places> planar;
  std::map<BufferId, Places> contracted;
  for (const Kernel& kernel : program.kernels) {
    for (const Stage& stage : kernel.stages) {
      std::map<BufferId, Places> touched;
      for (const Access& access : accesses(stage))
        (stage.is<Contraction>() ? contracted : touched)[access.buffer].push_back(access.indices);
      for (auto& [buffer, places] : touched) {
        if (stage.stores.size() > 1 && places.size() >= kManyPlanes) planar[buffer] = std::move(places);
      }
    }
  }
  for (const auto& [id, places] : planar) {
    Buffer& buffer = program.buffers[id];
    if (buffer.space != plan::Space::arena || buffer.is_exchanged) continue;
    const auto addresses = [&] {
      ir::Ints terms;
      for (const Indices* at : contracted[id]) terms.push_back(std::ssize(program.address(id, *at).terms));
      return terms;
    };
    const ir::Ints dense = buffer.strides;
    const ir::Ints before = addresses();
    skew(buffer, places);
    // A contraction that takes a plane's axis and its neighbour as one needs them dense.
    if (addresses() != before) buffer.strides = dense;
  }
}

}  // namespace gradplan::codegen::cpu
