#include "runtime/cuda/device.h"

#include <array>
#include <charconv>
#include <ranges>

#include "support/units.h"

namespace gradplan::runtime::cuda {
namespace {

/// A kernel that wants more shared memory than this must say so.
constexpr int64_t kDefaultSharedBytes = int64_t{48} << 10;

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

Device::Scope::Scope(const Device& device) noexcept
    : driver_(device.driver_), is_pushed_(driver_.context_push(device.context_) == CUDA_SUCCESS) {}

Device::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (is_pushed_) driver_.context_pop(&popped);
}

Device::Device(int ordinal) {
  user_check(ordinal >= 0 && ordinal < driver_.devices, "there is no GPU {}: the NVIDIA driver found {}",
             ordinal, counted(driver_.devices, "GPU"));
  driver_.check(driver_.device_get(&device_, ordinal), "open the GPU");
  driver_.check(driver_.primary_context_retain(&context_, device_), "open the GPU");
}

Device::~Device() {
  {
    const Scope scope(*this);
    for (const auto& release : std::views::reverse(releases_)) release();
  }
  driver_.primary_context_release(device_);
}

void Device::drain() const noexcept {
  for (CUstream stream : streams_) driver_.stream_synchronize(stream);
}

int Device::attribute(CUdevice_attribute which) const {
  int value = 0;
  driver_.check(driver_.device_get_attribute(&value, which, device_), "query the GPU");
  return value;
}

std::string Device::name() const {
  std::array<char, 256> text{};
  driver_.check(driver_.device_get_name(text.data(), text.size() - 1, device_), "query the GPU");
  return text.data();
}

std::string Device::kind() const {
  return fmt::format("{}, sm_{}{}, {} multiprocessors", name(),
                     attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                     attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                     attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
}

int Device::capability() const {
  return attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

void Device::require(const std::string& arch, int64_t bytes) const {
  constexpr std::string_view kPrefix = "sm_";
  int needed = 0;
  if (arch.starts_with(kPrefix))
    std::from_chars(arch.data() + kPrefix.size(), arch.data() + arch.size(), needed);
  user_check(needed > 0, "the plan is for the unknown architecture '{}'", arch);
  user_check(capability() >= needed, "the plan is for {} or newer, but the GPU ({}) is sm_{}", arch, name(),
             capability());

  size_t free = 0;
  size_t total = 0;
  driver_.check(driver_.memory_get_info(&free, &total), "query the GPU's memory");
  user_check(
      static_cast<size_t>(bytes) <= free,
      "too little GPU memory: the plan needs {}, but the GPU ({}) has {} free of {}; free some, or compile "
      "with a smaller batch or --memory-budget",
      format_bytes(bytes), name(), format_bytes(free), format_bytes(total));
}

std::byte* Device::allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  CUdeviceptr address = 0;
  driver_.check(driver_.memory_allocate(&address, bytes),
                "allocate " + format_bytes(bytes) + " of GPU memory");
  releases_.emplace_back([this, address] { driver_.memory_free(address); });
  return reinterpret_cast<std::byte*>(address);
}

std::byte* Device::allocate_pinned(int64_t bytes) {
  if (bytes == 0) return nullptr;
  void* address = nullptr;
  driver_.check(driver_.pinned_allocate(&address, bytes, 0),
                "pin " + format_bytes(bytes) + " of host memory");
  releases_.emplace_back([this, address] { driver_.pinned_free(address); });
  return static_cast<std::byte*>(address);
}

CUstream Device::create_stream() {
  CUstream stream = nullptr;
  driver_.check(driver_.stream_create(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  releases_.emplace_back([this, stream] { driver_.stream_destroy(stream); });
  return streams_.emplace_back(stream);
}

CUevent Device::create_event(CUevent_flags flags) {
  CUevent event = nullptr;
  driver_.check(driver_.event_create(&event, flags), "create an event");
  releases_.emplace_back([this, event] { driver_.event_destroy(event); });
  return event;
}

CUmodule Device::compile_ptx(std::span<const std::byte> ptx) const {
  const std::string text(reinterpret_cast<const char*>(ptx.data()), ptx.size());
  std::array<char, 4096> log{};
  std::array options{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void*, 2> values{log.data(), reinterpret_cast<void*>(log.size() - 1)};
  CUmodule module = nullptr;
  const CUresult result =
      driver_.module_load(&module, text.c_str(), options.size(), options.data(), values.data());
  user_check(result != CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
             "the NVIDIA driver is too old for the plan's PTX; update it, or compile for a lower --arch");
  driver_.check(result,
                log[0] == 0 ? "load the plan's PTX" : fmt::format("load the plan's PTX ({})", log.data()));
  return module;
}

CUmodule Device::load_module(const plan::Plan& plan) {
  CUmodule module = nullptr;
  // A cubin suits one generation of GPUs, and no driver that is older than its ptxas.
  if (plan.cubin.empty() ||
      driver_.module_load(&module, plan.cubin.data(), 0, nullptr, nullptr) != CUDA_SUCCESS)
    module = compile_ptx(plan.code);
  releases_.emplace_back([this, module] { driver_.module_unload(module); });
  return module;
}

std::vector<CUfunction> Device::load_kernels(const plan::Plan& plan) {
  std::vector<CUfunction> functions;
  if (plan.kernels.empty()) return functions;
  CUmodule module = load_module(plan);
  const int shared_limit = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  for (const plan::Kernel& kernel : plan.kernels) {
    CUfunction& function = functions.emplace_back();
    driver_.check(driver_.module_get_function(&function, module, kernel.name.c_str()), "find " + kernel.name);
    if (kernel.scratch_bytes <= kDefaultSharedBytes) continue;
    user_check(
        kernel.scratch_bytes <= shared_limit,
        "the kernel {} needs {} of shared memory, but the GPU ({}) has {}; compile for this GPU's --arch",
        kernel.name, format_bytes(kernel.scratch_bytes), name(), format_bytes(shared_limit));
    driver_.check(driver_.function_set_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                                 static_cast<int>(kernel.scratch_bytes)),
                  "reserve shared memory for " + kernel.name);
  }
  return functions;
}

void Device::copy_to_device(void* to, const void* from, int64_t bytes, CUstream stream) const {
  if (bytes > 0)
    driver_.check(driver_.copy_to_device(address_of(to), from, bytes, stream), "copy to the GPU");
}

void Device::copy_to_host(void* to, const void* from, int64_t bytes, CUstream stream) const {
  if (bytes > 0)
    driver_.check(driver_.copy_to_host(to, address_of(from), bytes, stream), "copy from the GPU");
}

void Device::copy_on_device(void* to, const void* from, int64_t bytes, CUstream stream) const {
  if (bytes > 0)
    driver_.check(driver_.copy_on_device(address_of(to), address_of(from), bytes, stream), "copy on the GPU");
}

void Device::launch(CUfunction function, const plan::Kernel& kernel, void** parameters,
                    CUstream stream) const {
  const CUresult result = driver_.launch_kernel(function, kernel.tiles, 1, 1, kernel.block_threads, 1, 1,
                                                kernel.scratch_bytes, stream, parameters, nullptr);
  if (result != CUDA_SUCCESS) driver_.check(result, "launch " + kernel.name);
}

void Device::record(CUevent event, CUstream stream, CUevent_record_flags flags) const {
  driver_.check(driver_.event_record(event, stream, flags), "record an event");
}

void Device::wait(CUstream stream, CUevent event) const {
  driver_.check(driver_.stream_wait(stream, event, CU_EVENT_WAIT_DEFAULT), "order two streams");
}

void Device::synchronize(CUstream stream) const {
  driver_.check(driver_.stream_synchronize(stream), "finish the GPU's work");
}

void Device::synchronize(CUevent event) const {
  driver_.check(driver_.event_synchronize(event), "finish the GPU's work");
}

}  // namespace gradplan::runtime::cuda
