#include <algorithm>
#include <climits>
#include <cstring>
#include <utility>

#include "plan/memory_use.h"
#include "plan/plan_file.h"
#include "plan/ranges.h"
#include "runtime/c/gradplan.h"
#include "runtime/instance.h"
#include "runtime/outcome.h"
#include "runtime/replicas/callbacks.h"

using namespace gradplan;

struct gp_plan {
  using Infos = std::vector<gp_tensor_info>;
  struct Variant {
    Infos inputs;
    Infos outputs;
    std::vector<gp_range> ranges;
  };

  std::shared_ptr<const plan::Plan> plan;
  std::vector<std::vector<Variant>> entries;
  Infos state;
};

struct gp_instance {
  runtime::Instance instance;
};

namespace {

thread_local std::string last_error;

gp_status guarded(const auto& body) noexcept {
  using enum runtime::Outcome;
  switch (runtime::outcome_of(body, last_error)) {
    case done: return GP_OK;
    case user_error: return GP_REFUSED;
    case data_error: return GP_DATA_ERROR;
    case out_of_memory: return GP_OUT_OF_MEMORY;
    default: return GP_INTERNAL_ERROR;
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  user_check(pointer != nullptr, "'{}' is NULL", name);
  return pointer;
}

template <class T>
const T* item(const std::vector<T>* items, size_t index) {
  return items != nullptr && index < items->size() ? &(*items)[index] : nullptr;
}

gp_tensor_info describe(const std::string& name, const TensorType& type,
                        const std::vector<int64_t>& strides) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are string literals.
  const char* dtype = to_string(type.dtype).data();
  return {name.c_str(),      dtype,          type.shape.size(),
          type.shape.data(), strides.data(), static_cast<size_t>(type.bytes())};
}

gp_plan::Infos describe(const std::vector<plan::Slot>& slots) {
  gp_plan::Infos infos;
  for (const plan::Slot& slot : slots) infos.push_back(describe(slot.name, slot.type, slot.strides));
  return infos;
}

gp_status make_plan(gp_plan** out_plan, const auto& load) {
  return guarded([&] {
    *given(out_plan, "out_plan") = nullptr;
    auto made = std::make_unique<gp_plan>(std::make_shared<const plan::Plan>(load()));
    for (const plan::Entry& entry : made->plan->entries) {
      auto& variants = made->entries.emplace_back();
      for (const plan::Variant& variant : entry.variants) {
        variants.push_back({describe(variant.inputs), describe(variant.outputs)});
        for (const auto& [input, least, most] : variant.ranges)
          variants.back().ranges.push_back({static_cast<size_t>(input), least, most});
      }
    }
    for (const plan::StateSlot& slot : made->plan->state)
      made->state.push_back(describe(slot.variable.name, slot.variable.type, slot.strides));
    *out_plan = made.release();
  });
}

const gp_plan::Variant* find_variant(const gp_plan* plan, size_t entry, size_t variant) {
  return plan != nullptr ? item(item(&plan->entries, entry), variant) : nullptr;
}

gp_status write_shape(const gp_plan* plan, size_t entry, size_t variant, plan::Space space, size_t index,
                      const int64_t* sizes, int64_t* out_shape) {
  return guarded([&] {
    user_check(find_variant(given(plan, "plan"), entry, variant) != nullptr,
               "the plan has no entry {} with a variant {}", entry, variant);
    const plan::Variant& found = plan->plan->entries[entry].variants[variant];
    const plan::Slot* slot = item(space == plan::Space::input ? &found.inputs : &found.outputs, index);
    user_check(slot != nullptr, "the entry has no such tensor: {}", index);
    const std::span values(found.ranges.empty() ? sizes : given(sizes, "sizes"), found.ranges.size());
    plan::check_sizes(found, values);
    Shape shape = slot->type.shape;
    plan::resize(shape, found, space, static_cast<int64_t>(index), values);
    std::ranges::copy(shape, given(out_shape, "out_shape"));
  });
}

runtime::Options options_from(const gp_options& options) {
  // A later version will add fields at the end, and read them only if `size` covers them.
  user_check(options.size == sizeof(gp_options), "gp_options.size is {}, but this library knows only {}",
             options.size, sizeof(gp_options));
  runtime::Options converted{.seed = options.seed,
                             .threads = static_cast<int>(std::min<size_t>(options.threads, INT_MAX)),
                             .bound_arena = options.arena};
  for (size_t i = 0; i < options.state_count; ++i) {
    const gp_binding& binding = given(options.state, "state")[i];
    user_check(converted.bound_state.emplace(given(binding.name, "name"), binding.address).second,
               "the state '{}' is bound twice", binding.name);
  }
  if (options.replicas != nullptr) converted.communicator = runtime::make_communicator(*options.replicas);
  return converted;
}

void check_pointers(const char* kind, const std::vector<plan::Slot>& slots, const void* const* pointers,
                    size_t count) {
  user_check(count == slots.size(), "the entry has {} {}, not {}", slots.size(), kind, count);
  for (size_t i = 0; i < count; ++i) {
    const auto address = reinterpret_cast<uintptr_t>(given(given(pointers, kind)[i], slots[i].name.c_str()));
    user_check(address % byte_size(slots[i].type.dtype) == 0, "'{}' is not aligned to its elements",
               slots[i].name);
  }
}

TensorType state_type(gp_instance* instance, const char* name) {
  const plan::Plan& plan = given(instance, "instance")->instance.plan();
  return plan.state[runtime::find_state(plan, given(name, "name"))].variable.whole_type();
}

TensorType sized_state_type(gp_instance* instance, const char* name, size_t bytes) {
  TensorType type = state_type(instance, name);
  user_check(std::cmp_equal(type.bytes(), bytes), "the state '{}' is {}, which has {} bytes, not {}", name,
             to_string(type), type.bytes(), bytes);
  return type;
}

TensorType scalar_state_type(gp_instance* instance, const char* name) {
  TensorType type = state_type(instance, name);
  user_check(type.elements() == 1, "the state '{}' is {}, not one number", name, to_string(type));
  return type;
}

}  // namespace

const char* gp_last_error() { return last_error.c_str(); }

gp_status gp_plan_load(const char* path, gp_plan** out_plan) {
  return make_plan(out_plan, [&] { return plan::load(given(path, "path")); });
}

gp_status gp_plan_from_memory(const void* bytes, size_t size, gp_plan** out_plan) {
  return make_plan(out_plan, [&] {
    return plan::deserialize({static_cast<const std::byte*>(given(bytes, "bytes")), size});
  });
}

void gp_plan_destroy(gp_plan* plan) { delete plan; }

size_t gp_plan_peak_bytes(const gp_plan* plan) { return plan != nullptr ? plan::peak_bytes(*plan->plan) : 0; }

size_t gp_plan_arena_bytes(const gp_plan* plan) { return plan != nullptr ? plan->plan->arena_bytes : 0; }

size_t gp_plan_arena_alignment(const gp_plan* plan) {
  return plan != nullptr ? plan::alignment(plan->plan->target) : 0;
}

size_t gp_plan_entry_count(const gp_plan* plan) { return plan != nullptr ? plan->entries.size() : 0; }

size_t gp_plan_replicas(const gp_plan* plan) { return plan != nullptr ? plan->plan->replicas : 0; }

const char* gp_plan_entry_name(const gp_plan* plan, size_t entry) {
  return entry < gp_plan_entry_count(plan) ? plan->plan->entries[entry].name.c_str() : nullptr;
}

gp_status gp_plan_find_entry(const gp_plan* plan, const char* name, size_t* out_entry) {
  return guarded([&] {
    *given(out_entry, "out_entry") = runtime::find_entry(*given(plan, "plan")->plan, given(name, "name"));
  });
}

size_t gp_plan_variant_count(const gp_plan* plan, size_t entry) {
  return entry < gp_plan_entry_count(plan) ? plan->entries[entry].size() : 0;
}

const gp_tensor_info* gp_plan_input(const gp_plan* plan, size_t entry, size_t variant, size_t index) {
  const gp_plan::Variant* found = find_variant(plan, entry, variant);
  return found != nullptr ? item(&found->inputs, index) : nullptr;
}

const gp_tensor_info* gp_plan_output(const gp_plan* plan, size_t entry, size_t variant, size_t index) {
  const gp_plan::Variant* found = find_variant(plan, entry, variant);
  return found != nullptr ? item(&found->outputs, index) : nullptr;
}

const gp_range* gp_plan_range(const gp_plan* plan, size_t entry, size_t variant, size_t index) {
  const gp_plan::Variant* found = find_variant(plan, entry, variant);
  return found != nullptr ? item(&found->ranges, index) : nullptr;
}

gp_status gp_plan_input_shape(const gp_plan* plan, size_t entry, size_t variant, size_t index,
                              const int64_t* sizes, int64_t* out_shape) {
  return write_shape(plan, entry, variant, plan::Space::input, index, sizes, out_shape);
}

gp_status gp_plan_output_shape(const gp_plan* plan, size_t entry, size_t variant, size_t index,
                               const int64_t* sizes, int64_t* out_shape) {
  return write_shape(plan, entry, variant, plan::Space::output, index, sizes, out_shape);
}

const gp_tensor_info* gp_plan_state(const gp_plan* plan, size_t index) {
  return plan != nullptr ? item(&plan->state, index) : nullptr;
}

gp_status gp_instance_create(const gp_plan* plan, const gp_options* options, gp_instance** out_instance) {
  return guarded([&] {
    *given(out_instance, "out_instance") = nullptr;
    const runtime::Options converted = options != nullptr ? options_from(*options) : runtime::Options();
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): guarded() handles it.
    *out_instance = new gp_instance{runtime::Instance(given(plan, "plan")->plan, converted)};
  });
}

void gp_instance_destroy(gp_instance* instance) { delete instance; }

gp_status gp_instance_run(gp_instance* instance, size_t entry, size_t variant, const void* const* inputs,
                          size_t input_count, void* const* outputs, size_t output_count) {
  return guarded([&] {
    const plan::Entry* found = item(&given(instance, "instance")->instance.plan().entries, entry);
    user_check(found != nullptr && variant < found->variants.size(),
               "the plan has no entry {} with a variant {}", entry, variant);
    check_pointers("inputs", found->variants[variant].inputs, inputs, input_count);
    check_pointers("outputs", found->variants[variant].outputs, outputs, output_count);
    instance->instance.run(entry, variant, {inputs, input_count}, {outputs, output_count});
  });
}

gp_status gp_instance_read_state(gp_instance* instance, const char* name, void* elements, size_t bytes) {
  return guarded([&] {
    sized_state_type(instance, name, bytes);
    auto* next = static_cast<std::byte*>(given(elements, "elements"));
    instance->instance.read_state(
        name, [&](std::span<const std::byte> part) { next = std::ranges::copy(part, next).out; });
  });
}

gp_status gp_instance_write_state(gp_instance* instance, const char* name, const void* elements,
                                  size_t bytes) {
  return guarded([&] {
    const int64_t size = byte_size(sized_state_type(instance, name, bytes).dtype);
    const auto* all = static_cast<const std::byte*>(given(elements, "elements"));
    instance->instance.write_state(name, [&](int64_t first, std::span<std::byte> part) {
      std::memcpy(part.data(), all + first * size, part.size());
    });
  });
}

gp_status gp_instance_get(gp_instance* instance, const char* name, double* out_value) {
  return guarded([&] {
    scalar_state_type(instance, name);
    *given(out_value, "out_value") = instance->instance.read_state(name).value(0);
  });
}

gp_status gp_instance_set(gp_instance* instance, const char* name, double value) {
  return guarded([&] {
    const io::HostTensor tensor = io::HostTensor::from_values(scalar_state_type(instance, name), {&value, 1});
    instance->instance.write_state(name, tensor);
  });
}
