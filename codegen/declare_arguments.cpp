#include "codegen/declare_arguments.h"

#include <algorithm>
#include <limits>
#include <map>

namespace gradplan::codegen {
namespace {

constexpr Range kNothing{std::numeric_limits<int64_t>::max(), std::numeric_limits<int64_t>::min()};

Range hull(Range a, Range b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

/// The first and last element that the indices can reach. An index is taken to stay on its axis if it has a
/// guard, or the digits of a reshaping, whose ranges are too wide when added up one by one.
Range elements_at(const Buffer& buffer, const Indices& indices, bool is_guarded) {
  const auto is_digit = [](const Index::Term& term) {
    return term.atom->kind == Expr::Kind::quotient || term.atom->kind == Expr::Kind::remainder;
  };
  Range elements;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    Range range = indices[axis].range();
    if (is_guarded || std::ranges::any_of(indices[axis].terms, is_digit)) {
      const int64_t last = buffer.type.shape[axis] - 1;
      range = {std::clamp<int64_t>(range.low, 0, last), std::clamp<int64_t>(range.high, 0, last)};
    }
    elements.low += range.low * buffer.strides[axis];
    elements.high += range.high * buffer.strides[axis];
  }
  return elements;
}

/// The elements of a buffer that a kernel reaches.
struct Reach {
  Range stored = kNothing;
  Range loaded = kNothing;  ///< Leaves out what the kernel reads back from its own earlier stages.
};

std::map<BufferId, Reach> reaches(const Program& program, const Kernel& kernel) {
  std::map<BufferId, Reach> found;
  for (const Stage& stage : kernel.stages) {
    for (const Expr* load : stage.exprs()) {
      if (load->kind != Expr::Kind::load) continue;
      const Range range = elements_at(program.buffers[load->number], load->indices, load->guard() != nullptr);
      Reach& reach = found[load->number];
      if (range.low < reach.stored.low || range.high > reach.stored.high)
        reach.loaded = hull(reach.loaded, range);
    }
    for (const Store& store : stage.stores) {
      Range& stored = found[store.buffer].stored;
      stored = hull(stored, elements_at(program.buffers[store.buffer], store.indices, false));
    }
  }
  return found;
}

/// The version that the kernel meant to find before any map was made to overwrite the buffer in place. It is
/// not taken from the launch order, so that the verifier can catch a reader that runs too late.
int64_t meant_version(const Kernel& kernel, BufferId buffer, Writes& writes) {
  Range generations = kNothing;
  for (const Stage& stage : kernel.stages) {
    if (stage.generations.contains(buffer)) generations = hull(generations, stage.generations.at(buffer));
  }
  ir::Ints& ends = writes.before_overwrites;
  if (generations.high > std::ssize(ends)) ends.resize(generations.high, writes.count);
  return generations.low < std::ssize(ends) ? ends[generations.low] : writes.count;
}

}  // namespace

std::vector<plan::Argument> declare_arguments(const Program& program, const Kernel& kernel,
                                              std::span<Writes> writes) {
  const std::map<BufferId, Reach> reached = reaches(program, kernel);
  std::vector<plan::Argument> declared = launch_arguments(program, kernel);
  for (plan::Argument& argument : declared) {
    const Buffer& buffer = program.buffers[argument.buffer];
    // No stage touches what only a library needs.
    const Reach whole{{0, buffer.bytes() / byte_size(buffer.type.dtype) - 1}};
    const auto [stored, loaded] = reached.contains(argument.buffer) ? reached.at(argument.buffer) : whole;
    if (loaded.low > loaded.high) argument.access = plan::Access::write;
    argument.begin = hull(stored, loaded).low * byte_size(buffer.type.dtype);
    argument.end = (hull(stored, loaded).high + 1) * byte_size(buffer.type.dtype);
    if (kernel.is_transfer()) argument.end = buffer.bytes();
    // Old state is version 0 wherever its reader runs, so the verifier catches one that follows the update.
    const bool means_old_state =
        buffer.space == plan::Space::state && !buffer.is_read_updated && !buffer.is_carried;
    argument.version = means_old_state && argument.access == plan::Access::read
                           ? 0
                           : meant_version(kernel, argument.buffer, writes[argument.buffer]);
  }
  for (const plan::Argument& argument : declared) {
    if (argument.access != plan::Access::read) ++writes[argument.buffer].count;
  }
  return declared;
}

}  // namespace gradplan::codegen
