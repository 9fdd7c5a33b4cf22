// Modules, functions and launches.

#include <algorithm>
#include <cstdio>

#include "simulator/driver/driver.h"
#include "simulator/interpreter/launch.h"
#include "simulator/ptx/parser.h"

using namespace gradplan::simulator;

namespace {

/// The error log that the options of cuModuleLoadDataEx ask for.
class ErrorLog {
 public:
  ErrorLog(unsigned count, const CUjit_option* options, void** values) {
    require(count == 0 || (options != nullptr && values != nullptr), "the options are null");
    for (unsigned i = 0; i < count; ++i) {
      if (options[i] == CU_JIT_ERROR_LOG_BUFFER) buffer_ = static_cast<char*>(values[i]);
      if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) size_slot_ = &values[i];
    }
    require((buffer_ == nullptr) == (size_slot_ == nullptr), "an error log needs both a buffer and a size");
  }

  void write(const char* message) {
    if (size_slot_ == nullptr) return;
    const auto capacity = static_cast<unsigned>(std::bit_cast<uintptr_t>(*size_slot_));
    std::snprintf(buffer_, capacity, "%s", message);
    *size_slot_ = std::bit_cast<void*>(strnlen(buffer_, capacity));
  }

 private:
  char* buffer_ = nullptr;
  void** size_slot_ = nullptr;
};

CUmodule load_module(Context& context, const char* text) {
  // No machine code is simulated, so every cubin is for another GPU.
  if (std::string_view(text).starts_with("\177ELF")) throw Refusal(CUDA_ERROR_NO_BINARY_FOR_GPU);
  const ptx::Module source = ptx::parse(text);
  const Settings& settings = context.settings;
  if (source.version > settings.max_ptx_version()) {
    throw Refusal(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, fmt::format("PTX {}.{} is newer than the driver",
                                                                  source.version / 10, source.version % 10));
  }
  const int device = settings.compute_capability;
  if (source.target_is_exact ? source.target != device : source.target > device) {
    throw Refusal(CUDA_ERROR_INVALID_PTX,
                  fmt::format("PTX for sm_{} cannot run on sm_{}", source.target, device));
  }
  context.require_memory(std::string_view(text).size());
  return context.modules.add(std::make_unique<Module>(source, context.memory));
}

void check_shape(const Function& function, const Launch& launch) {
  const Kernel& kernel = *function.kernel;
  const auto& [grid, block, shared_bytes, parameters] = launch;
  require(std::ranges::min(grid) > 0 && grid[0] <= kMaxGridX && std::max(grid[1], grid[2]) <= kMaxGridYZ,
          "kernel '{}' cannot have a grid of {}x{}x{} blocks", kernel.name, grid[0], grid[1], grid[2]);
  require(std::ranges::min(block) > 0 && std::ranges::max(block) <= kMaxBlockThreads &&
              block[2] <= kMaxBlockZ && ptx::volume(block) <= kMaxBlockThreads,
          "kernel '{}' cannot have a block of {}x{}x{} threads", kernel.name, block[0], block[1], block[2]);
  require(block == kernel.required_threads.value_or(block),
          "a block of {}x{}x{} threads breaks the .reqntid of kernel '{}'", block[0], block[1], block[2],
          kernel.name);
  require(ptx::volume(block) <= ptx::volume(kernel.max_threads.value_or(block)),
          "a block of {} threads breaks the .maxntid of kernel '{}'", ptx::volume(block), kernel.name);
  require(shared_bytes <= function.max_dynamic_shared_bytes,
          "kernel '{}' asks for {} bytes of dynamic shared memory, but "
          "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES is {}",
          kernel.name, shared_bytes, function.max_dynamic_shared_bytes);
}

std::vector<std::byte> copy_parameters(const Kernel& kernel, void* const* pointers) {
  std::vector<std::byte> bytes(kernel.parameter_bytes);
  for (const KernelVariable& parameter : kernel.parameters) {
    if (pointers == nullptr || *pointers == nullptr) {
      fault(FaultKind::api_misuse, "kernel '{}' has no value for {}", kernel.name, parameter.name);
    }
    std::memcpy(bytes.data() + parameter.offset, *pointers++, parameter.bytes);
  }
  return bytes;
}

Footprint footprint_of(const Function& function, const Launch& launch, DeviceMemory& memory) {
  const Kernel& kernel = *function.kernel;
  Footprint footprint{.name = fmt::format("kernel '{}'", kernel.name), .module = function.module};
  for (size_t index = 0; kernel.argument_ranges && index < kernel.argument_ranges->size(); ++index) {
    const ptx::ArgumentRange& range = (*kernel.argument_ranges)[index];
    if (range.bytes == 0) continue;
    uint64_t address = 0;
    std::memcpy(&address, &launch.parameters[kernel.parameters[index].offset], sizeof address);
    const Place place =
        memory.locate(address, range.bytes, fmt::format("{}: argument {}", footprint.name, index));
    footprint.touches.push_back({place, range.bytes, range.readable, range.writable, true});
  }
  return footprint;
}

}  // namespace

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned option_count, CUjit_option* options,
                            void** option_values) {
  return context_call(__func__, [&](Context& context) {
    context.require_no_capture();
    ErrorLog log(option_count, options, option_values);
    try {
      dereference(module) = load_module(context, &dereference(static_cast<const char*>(image)));
      log.write("");
    } catch (const std::exception& error) {
      log.write(error.what());
      throw;
    }
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return cuModuleLoadDataEx(module, image, 0, nullptr, nullptr);
}

CUresult cuModuleUnload(CUmodule module) {
  return context_call(__func__, [&](Context& context) {
    context.prepare_to_free([&](const Footprint& footprint) { return footprint.module == module; });
    context.modules.remove(module);
    std::erase_if(context.functions.all(), [&](const auto& entry) { return entry.second.module == module; });
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return context_call(__func__, [&](Context& context) {
    const Kernel* kernel = context.modules[module]->find_kernel(&dereference(name));
    if (kernel == nullptr) throw Refusal(CUDA_ERROR_NOT_FOUND);
    const auto& known = context.functions.all();
    const auto found =
        std::ranges::find_if(known, [&](const auto& entry) { return entry.second.kernel == kernel; });
    dereference(function) =
        found != known.end()
            ? found->first
            : context.functions.add({module, kernel, kDefaultSharedBytes - kernel->static_shared_bytes});
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return context_call(__func__, [&](Context& context) {
    Function& function = context.functions[handle];
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
      require(value >= -1 && value <= 100, "the carve-out is a percentage, not {}", value);
      return;
    }
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value >= 0,
            "attribute {} cannot be set to {}", static_cast<int>(attribute), value);
    if (function.kernel->static_shared_bytes + value > context.settings.max_shared_bytes()) {
      throw Refusal(CUDA_ERROR_INVALID_VALUE);
    }
    function.max_dynamic_shared_bytes = value;
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  return context_call(__func__, [&](Context& context) {
    const Function& function = context.functions[handle];
    require(extra == nullptr, "parameters in `extra` are not simulated");
    const Launch launch{{grid_x, grid_y, grid_z},
                        {block_x, block_y, block_z},
                        shared_bytes,
                        copy_parameters(*function.kernel, parameters)};
    check_shape(function, launch);
    context.enqueue(
        stream, [&context, kernel = function.kernel, launch] { run_kernel(*kernel, launch, context.memory); },
        footprint_of(function, launch, context.memory));
  });
}
