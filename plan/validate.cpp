#include "plan/validate.h"

#include <algorithm>
#include <limits>
#include <set>
#include <span>
#include <string_view>

#include "plan/collectives.h"
#include "plan/ranges.h"
#include "plan/verify.h"
#include "support/overloaded.h"
#include "support/strides.h"

namespace gradplan::plan {
namespace {

using gradplan::to_string;

constexpr int64_t kMaxThreads = int64_t{1} << 16;
constexpr int64_t kMaxBlockThreads = 1024;
constexpr int64_t kMaxNumber = std::numeric_limits<int64_t>::max();

/// Runs `body`, and says in front of any fault where it lies.
template <class Name, class Body>
void within(std::string_view kind, const Name& name, Body body) {
  try {
    body();
  } catch (const UserError& fault) {
    user_error("{} {}: {}", kind, name, fault.what());
  }
}

void check_range(std::string_view what, int64_t value, int64_t lowest, int64_t highest) {
  user_check(value >= lowest && value <= highest, "{} is {}, outside {} to {}", what, value, lowest, highest);
}

template <class Enum>
void check_enumerator(std::string_view what, Enum value, Enum last) {
  check_range(what, static_cast<int64_t>(value), 0, static_cast<int64_t>(last));
}

template <class T>
const T& checked_item(std::string_view what, const std::vector<T>& items, int64_t index) {
  check_range(what, index, 0, std::ssize(items) - 1);
  return items[index];
}

void check_unique(std::set<std::string_view>& seen, std::string_view name) {
  user_check(seen.insert(name).second, "the name is used twice");
}

/// Checks that every element of a strided view lies in the first `limit` elements.
void check_view(const Shape& shape, Strides strides, int64_t offset, int64_t limit) {
  user_check(is_valid_shape(shape), "bad shape {}", to_string(shape));
  user_check(strides.size() == shape.size(), "{} strides for {} axes", strides.size(), shape.size());
  check_range("the offset", offset, 0, limit - 1);
  int64_t last = offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t steps = shape[axis] - 1;
    check_range("a stride", strides[axis], 0, steps == 0 ? kMaxElements : (limit - 1 - last) / steps);
    last += steps * strides[axis];
  }
}

void check_dtype(DType dtype) {
  static const int64_t count = std::ssize(dtype_names());
  check_range("the dtype", static_cast<int64_t>(dtype), 0, count - 1);
}

void check_layout(const TensorType& type, Strides strides) {
  check_dtype(type.dtype);
  check_view(type.shape, strides, 0, kMaxElements);
}

void check_state(const Plan& plan, const StateSlot& state) {
  const StateVariable& variable = state.variable;
  check_layout(variable.type, state.strides);
  user_check(!variable.is_sharded() ||
                 (is_valid_shape(variable.whole_shape) && state.strides == std::vector<int64_t>{1} &&
                  variable.type.elements() == ceil_div(element_count(variable.whole_shape), plan.replicas)),
             "it is not one replica's part of {}", to_string(variable.whole_shape));
  user_check(state.initial.view.empty() || std::ssize(state.initial.view) == variable.whole_type().bytes(),
             "its initial value has {} bytes", state.initial.view.size());
  user_check(!variable.is_on_host || plan.target == Target::cuda, "it is on the host, in a plan for the CPU");
  check_enumerator("the role", variable.role, StateRole::seed);
  check_enumerator("the initializer", variable.initializer.kind, Initializer::Kind::normal);
  user_check(variable.role != StateRole::hyperparameter || variable.type.elements() == 1,
             "a hyperparameter must be a scalar");
  user_check(variable.role != StateRole::seed || variable.type == TensorType{DType::i64, {}},
             "a seed must be an i64 scalar");
}

void check_kernel(const Plan& plan, const Kernel& kernel) {
  check_range("the tile count", kernel.tiles, 1, kMaxTiles);
  check_range("the scratch size", kernel.scratch_bytes, 0, kMaxScratchBytes);
  if (plan.target == Target::cpu) {
    check_range("the code offset", kernel.code_offset, 0, std::ssize(plan.code) - 1);
  } else {
    check_range("the block size", kernel.block_threads, 1, kMaxBlockThreads);
  }
}

void check_slots(std::string_view kind, const std::vector<Slot>& slots, const std::vector<Slot>& main_slots) {
  const auto alike = [](const Slot& a, const Slot& b) {
    return a.name == b.name && a.type.dtype == b.type.dtype;
  };
  user_check(std::ranges::equal(slots, main_slots, alike), "its {}s differ from the first variant's", kind);
  std::set<std::string_view> names;
  for (const Slot& slot : slots) {
    within(kind, slot.name, [&] {
      check_unique(names, slot.name);
      check_layout(slot.type, slot.strides);
    });
  }
}

/// The size of the memory that a buffer lies in.
int64_t room_for(const Plan& plan, const Variant& variant, const Buffer& buffer) {
  switch (buffer.space) {
    case Space::state: {
      const StateSlot& state = checked_item("the slot", plan.state, buffer.slot);
      return spanned_bytes(state.variable.type, state.strides);
    }
    case Space::input:
    case Space::output: {
      const Slot& slot = checked_item(
          "the slot", buffer.space == Space::input ? variant.inputs : variant.outputs, buffer.slot);
      return spanned_bytes(slot.type, slot.strides);
    }
    case Space::constant: return std::ssize(plan.constants);
    case Space::arena: return plan.arena_bytes;
    case Space::host: return plan.host_arena_bytes;
    case Space::status:
      check_range("the slot", buffer.slot, 0, std::ssize(variant.pauses));
      return sizeof(Status);
  }
  user_error("unknown space");
}

bool is_placed(const Buffer& buffer) {
  return buffer.space == Space::arena || buffer.space == Space::constant || buffer.space == Space::host;
}

void check_buffer(const Plan& plan, const Variant& variant, const Buffer& buffer) {
  check_dtype(buffer.type.dtype);
  const int64_t room = room_for(plan, variant, buffer);
  check_range("the offset", buffer.offset, 0, is_placed(buffer) ? room : 0);
  check_range("the size", buffer.bytes, 0, room - buffer.offset);
  const bool is_given = buffer.space == Space::state || buffer.space == Space::input;
  check_range("the pause that it follows", buffer.after, 0, is_given ? std::ssize(variant.pauses) : 0);
  if (buffer.space != Space::arena) return;
  user_check(buffer.offset % alignment(plan.target) == 0, "offset {} is misaligned", buffer.offset);
  check_range("the first launch", buffer.first, 0, std::ssize(variant.launches) - 1);
  check_range("the last launch", buffer.last, buffer.first, std::ssize(variant.launches) - 1);
}

/// The buffer of one of a library call's arguments.
const Buffer& library_buffer(const Variant& variant, const Launch& launch, const LibraryRoute& route,
                             int64_t argument, bool is_written) {
  const Argument& declared = checked_item("the library's argument", launch.arguments,
                                          checked_item("the library's argument", route.arguments, argument));
  user_check(declared.access != (is_written ? Access::read : Access::write),
             "the library {} argument {}, against its declared access", is_written ? "writes" : "reads",
             argument);
  return variant.buffers[declared.buffer];
}

void check_operation(const auto& buffer_of, const LibraryProduct& product) {
  const DType factors = buffer_of(0, false).type.dtype;
  const DType result = buffer_of(2, true).type.dtype;
  user_check((factors == DType::f32 || is_narrow(factors)) && (result == DType::f32 || result == factors),
             "no library makes {} from {}", to_string(result), to_string(factors));
  const auto check_operand = [&](int64_t argument, DType dtype, const Matrix& matrix, int64_t rows,
                                 int64_t columns) {
    within("product operand", argument, [&] {
      const Buffer& buffer = buffer_of(argument, argument == 2);
      user_check(buffer.type.dtype == dtype, "it is not {}", to_string(dtype));
      check_view({product.batch, rows, columns},
                 {{matrix.batch_stride, matrix.row_stride, matrix.column_stride}}, matrix.offset,
                 buffer.bytes / byte_size(dtype));
      user_check((matrix.column_stride == 1 && matrix.row_stride >= columns) ||
                     (matrix.row_stride == 1 && matrix.column_stride >= rows),
                 "it is neither row-major nor column-major");
    });
  };
  check_operand(0, factors, product.a, product.m, product.k);
  check_operand(1, factors, product.b, product.k, product.n);
  check_operand(2, result, product.c, product.m, product.n);
  if (product.bias != -1) check_operand(product.bias, result, {0, 0, product.n, 1}, 1, product.n);
  if (product.addend != -1) check_operand(product.addend, result, product.c, product.m, product.n);
  if (product.workspace != -1)
    user_check(buffer_of(product.workspace, true).space == Space::arena, "the workspace is not in the arena");
  user_check(product.c.column_stride == 1, "the product's result is not row-major");
}

void check_operation(const auto& buffer_of, const LibraryConvolution& convolution) {
  constexpr int64_t kMaxSize = std::numeric_limits<int32_t>::max();
  check_enumerator("the convolution's result", convolution.result, LibraryConvolution::Result::output);
  const auto spatial = std::ssize(convolution.stride);
  check_range("the number of spatial axes", spatial, 2, 3);
  const DType dtype = buffer_of(0, false).type.dtype;
  user_check(dtype == DType::f32 || is_narrow(dtype), "no library convolves {}", to_string(dtype));
  for (int64_t argument = 0; argument < 3; ++argument) {
    within("convolution operand", argument, [&] {
      const View& view = *convolution.views().at(argument);
      const Buffer& buffer = buffer_of(argument, argument == 2);
      user_check(buffer.type.dtype == dtype, "it is not {}", to_string(dtype));
      check_range("the rank", std::ssize(view.shape), spatial + 2, spatial + 2);
      check_view(view.shape, view.strides, view.offset, buffer.bytes / byte_size(dtype));
      check_range("the number of elements", element_count(view.shape), 1, kMaxSize);
    });
  }
  user_check(buffer_of(3, true).space == Space::arena, "the workspace is not in the arena");
  const Shape& image = convolution.image.shape;
  const Shape& weight = convolution.weight.shape;
  const Shape& output = convolution.output.shape;
  user_check(image[0] == output[0] && weight[0] == output[1] && image[1] % weight[1] == 0 &&
                 weight[0] % (image[1] / weight[1]) == 0,
             "the convolution's batches or channels do not agree");
  for (int64_t axis = 0; axis < spatial; ++axis) {
    const auto number = [&](const char* what, const std::vector<int64_t>& numbers, int64_t least) {
      check_range("the number of spatial axes", std::ssize(numbers), spatial, spatial);
      check_range(what, numbers[axis], least, kMaxSize);
      return numbers[axis];
    };
    const int64_t room = image[2 + axis] + number("a padding", convolution.padding_before, 0) +
                         number("a padding", convolution.padding_after, 0) -
                         number("a dilation", convolution.dilation, 1) * (weight[2 + axis] - 1) - 1;
    user_check(room >= 0 && room / number("a stride", convolution.stride, 1) + 1 == output[2 + axis],
               "the convolution's output has the wrong size");
  }
}

void check_tuned_call(const Plan& plan, const Variant& variant, const Launch& launch, const TunedCall& call) {
  const auto check_arguments = [&](std::span<const int64_t> arguments) {
    for (const int64_t argument : arguments) checked_item("an argument", launch.arguments, argument);
  };
  const auto check_step = [&](const KernelStep& step) {
    checked_item("the kernel", plan.kernels, step.kernel);
    check_arguments(step.arguments);
  };
  user_check(!call.kernels.empty(), "it has no kernel to fall back on");
  std::ranges::for_each(call.kernels, check_step);
  check_arguments(call.factors);
  check_range("the number of terms", call.terms, 1, kMaxNumber);
  check_range("the number of parts", call.parts, 1, kMaxElements);
  if (!call.library) return;
  check_arguments(call.library->arguments);
  if (call.library->finish) check_step(*call.library->finish);
  const auto buffer_of = [&](int64_t argument, bool is_written) -> const Buffer& {
    return library_buffer(variant, launch, *call.library, argument, is_written);
  };
  std::visit([&](const auto& operation) { check_operation(buffer_of, operation); }, call.library->operation);
}

void check_collective(const Plan& plan, const Collective& collective) {
  user_check(plan.replicas > 1, "it is a collective, in a plan for one replica");
  check_enumerator("the collective", collective.kind, Collective::Kind::reduce_scatter);
  check_enumerator("the combiner", collective.combiner, Collective::Combiner::min);
  check_dtype(collective.dtype);
  user_check(collective.dtype != DType::boolean && !is_narrow(collective.dtype), "it cannot exchange {}",
             to_string(collective.dtype));
  check_range("the count", collective.count, 1, kMaxBytes);
  check_range("the root", collective.root, 0, plan.replicas - 1);
}

void check_launch(const Plan& plan, const Variant& variant, int64_t index) {
  const Launch& launch = variant.launches[index];
  check_range("the stream", launch.stream, 0, kMaxStreams - 1);
  check_range("the operation count", launch.flops, 0, kMaxNumber / std::ssize(variant.launches));
  check_range("the recomputed operation count", launch.recomputed_flops, 0, launch.flops);
  for (const int64_t awaited : launch.waits) check_range("an awaited launch", awaited, 0, index - 1);
  for (const Argument& argument : launch.arguments) {
    const Buffer& buffer = checked_item("a buffer", variant.buffers, argument.buffer);
    check_enumerator("an access", argument.access, Access::read_write);
    user_check(buffer.space != Space::arena || (buffer.first <= index && index <= buffer.last),
               "it uses {} outside that buffer's life", buffer.name);
    if (argument.access == Access::read) continue;
    user_check(buffer.space != Space::input && buffer.space != Space::constant, "it writes the read-only {}",
               buffer.name);
    user_check(buffer.space != Space::state || index >= variant.commit_point,
               "it writes the state {} before the commit point", buffer.name);
    user_check(buffer.space != Space::status || index < variant.commit_point,
               "it writes the status after the commit point");
  }
  const auto check_call = [&](const KernelCall& call) {
    checked_item("the kernel", plan.kernels, call.kernel);
  };
  std::visit(
      Overloaded{check_call, [&](const TunedCall& call) { check_tuned_call(plan, variant, launch, call); },
                 [&](const Collective& collective) { check_collective(plan, collective); },
                 [&](const Copy&) {
                   user_check(plan.target == Target::cuda, "it is a copy, in a plan for the CPU");
                 }},
      launch.action);
}

void check_loops(const Variant& variant) {
  constexpr int64_t kMaxDepth = 64;
  std::vector<const Loop*> open;
  int64_t earliest = 0;
  for (const Loop& loop : variant.loops) {
    while (!open.empty() && open.back()->end <= loop.first) open.pop_back();
    check_range("a loop's first launch", loop.first, earliest, std::ssize(variant.launches) - 1);
    check_range("a loop's end", loop.end, loop.first + 1,
                open.empty() ? std::ssize(variant.launches) : open.back()->end);
    check_range("a loop's trip count", loop.trips, 1, kMaxNumber);
    check_range("a loop's depth", std::ssize(open), 0, kMaxDepth);
    user_check(variant.commit_point <= loop.first || variant.commit_point >= loop.end,
               "a loop holds the commit point");
    earliest = loop.first;
    open.push_back(&loop);
  }
}

void check_pauses(const Variant& variant) {
  Pause previous;
  for (const Pause& pause : variant.pauses) {
    within("pause", pause.name, [&] {
      check_range("the next launch", pause.launch, previous.launch, std::ssize(variant.launches));
      check_range("the number of checks", pause.checks, previous.checks, std::ssize(variant.checks));
      if (pause.output) checked_item("the output", variant.outputs, *pause.output);
    });
    previous = pause;
  }
}

void check_variant(const Plan& plan, const Variant& variant, const Variant& main) {
  check_slots("input", variant.inputs, main.inputs);
  check_slots("output", variant.outputs, main.outputs);
  check_range("the commit point", variant.commit_point, 0, std::ssize(variant.launches));
  check_loops(variant);
  check_pauses(variant);
  for (const double share :
       {variant.estimate.recomputing, variant.estimate.exchanging, variant.estimate.copying})
    user_check(share >= 0 && share <= 1, "a share of its time is {}", share);
  validate_ranges(variant);
  user_check(&variant == &main || (variant.ranges.empty() && main.ranges.empty()),
             "an entry with ranges has one variant");
  check_range("the live size", variant.live_bytes, 0, kMaxBytes);

  std::set<std::pair<Space, int64_t>> slots;
  for (const Buffer& buffer : variant.buffers) {
    within("buffer", buffer.name, [&] {
      check_buffer(plan, variant, buffer);
      user_check(is_placed(buffer) || slots.emplace(buffer.space, buffer.slot).second,
                 "another buffer has its slot");
    });
  }
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    within("launch", index, [&] { check_launch(plan, variant, index); });
  }
  for (const Check& check : variant.checks) {
    user_check(is_valid_shape(check.shape) && check.limit >= 0, "the check of {} is empty", check.subject);
    if (check.shows) check_dtype(*check.shows);
  }
  user_check(variant.checks.empty() || std::ranges::count(variant.buffers, Space::status, &Buffer::space) > 0,
             "it has checks but no status buffer");
  verify(variant);
  verify_collectives(plan, variant);
  verify_copies(plan, variant);
}

void check_plan(const Plan& plan) {
  check_enumerator("the target", plan.target, Target::cuda);
  check_range("the thread limit", plan.max_threads, 1, kMaxThreads);
  check_range("the number of replicas", plan.replicas, 1, kMaxReplicas);
  check_range("the arena's size", plan.arena_bytes, 0, kMaxBytes);
  check_range("the host arena's size", plan.host_arena_bytes, 0, plan.target == Target::cuda ? kMaxBytes : 0);
  user_check(plan.target == Target::cpu || std::ranges::find(plan.code, std::byte{0}) == plan.code.end(),
             "the PTX holds a NUL");
  // The driver would take any other bytes for text, and look for their end.
  constexpr std::string_view kElfMagic = "\177ELF";
  const std::string_view cubin(reinterpret_cast<const char*>(plan.cubin.data()), plan.cubin.size());
  user_check(cubin.empty() || (plan.target == Target::cuda && cubin.starts_with(kElfMagic)),
             "the cubin is not machine code for a GPU");

  std::set<std::string_view> state_names;
  for (const StateSlot& state : plan.state) {
    within("state", state.variable.name, [&] {
      check_unique(state_names, state.variable.name);
      check_state(plan, state);
    });
  }
  for (const Kernel& kernel : plan.kernels)
    within("kernel", kernel.name, [&] { check_kernel(plan, kernel); });

  user_check(!plan.entries.empty(), "it has no entry");
  std::set<std::string_view> entry_names;
  for (const Entry& entry : plan.entries) {
    within("entry", entry.name, [&] {
      check_unique(entry_names, entry.name);
      user_check(!entry.variants.empty(), "it has no variant");
      for (size_t index = 0; index < entry.variants.size(); ++index) {
        within("variant", index, [&] { check_variant(plan, entry.variants[index], entry.variants[0]); });
      }
    });
  }
}

}  // namespace

std::optional<std::string> find_fault(const Plan& plan) {
  try {
    check_plan(plan);
  } catch (const UserError& fault) {
    return fault.what();
  }
  return std::nullopt;
}

}  // namespace gradplan::plan
