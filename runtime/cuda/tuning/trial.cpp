#include "runtime/cuda/tuning/trial.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "plan/launches.h"
#include "runtime/cuda/tuning/samples.h"

namespace gradplan::runtime::cuda {
namespace {

// A larger result is compared in this many windows, from its first bytes to its last.
constexpr int64_t kWindows = 128;
constexpr int64_t kWindowBytes = 64 << 10;
constexpr int kMaxRuns = 7;
constexpr std::chrono::milliseconds kEnoughTime{10};

io::HostTensor sum_of_parts(const io::HostTensor& parts, int64_t count) {
  std::vector<double> sums(parts.type.elements() / count);
  for (int64_t i = 0; i < std::ssize(sums) * count; ++i) sums[i % sums.size()] += parts.value(i);
  return io::HostTensor::from_values({DType::f64, {std::ssize(sums)}}, sums);
}

}  // namespace

Trial::Trial(const Bench& bench, const TunedLaunch& tuned)
    : bench_(bench), device_(bench.device), tuned_(tuned), free_memory_(bench.free_memory) {
  std::map<int64_t, std::byte*> places;
  std::vector<void*> addresses;
  for (int64_t i = 0; i < std::ssize(tuned.launch.arguments); ++i) {
    const plan::Buffer& buffer = tuned.buffer(i);
    // A constant may be a table of indices, which nothing checks.
    const bool keeps_values = buffer.space == plan::Space::constant && !is_float(buffer.type.dtype);
    std::byte*& place = places[tuned.launch.arguments[i].buffer];
    if (place == nullptr && !keeps_values && !plan::is_scratch(tuned.call, i))
      samples_[i] = sample_for(tuned, i);
    if (place == nullptr) place = keeps_values ? bench.constants + buffer.offset : place_for(buffer.bytes);
    if (place == nullptr) return;
    addresses.push_back(place);
  }
  addresses_ = std::move(addresses);
  for (const auto& [argument, sample] : samples_) {
    if (tuned.launch.arguments[argument].access == plan::Access::read) fill(argument);
  }
}

std::byte* Trial::place_for(int64_t bytes) {
  if (const auto size = static_cast<size_t>(round_up(bytes, plan::kMaxAlignment));
      size <= free_memory_.size())
    return std::exchange(free_memory_, free_memory_.subspan(size)).data();
  const Driver& driver = device_.driver();
  CUdeviceptr address = 0;
  if (driver.memory_allocate(&address, bytes) != CUDA_SUCCESS) return nullptr;
  allocations_.emplace_back(nullptr, [&driver, address](void*) { driver.memory_free(address); });
  return reinterpret_cast<std::byte*>(address);
}

void Trial::fill(int64_t argument) const {
  auto* place = static_cast<std::byte*>(addresses_[argument]);
  const std::vector<std::byte>& sample = samples_.at(argument).data;
  device_.copy_to_device(place, sample.data(), std::ssize(sample), bench_.stream);
  const int64_t bytes = tuned_.buffer(argument).bytes;
  for (int64_t done = std::ssize(sample); done > 0 && done < bytes; done *= 2)
    device_.copy_on_device(place + done, place, std::min(done, bytes - done), bench_.stream);
}

io::HostTensor Trial::read(int64_t argument) const {
  const plan::Argument& declared = tuned_.launch.arguments[argument];
  const DType dtype = tuned_.buffer(argument).type.dtype;
  const int64_t size = byte_size(dtype);
  const int64_t elements = (declared.end - declared.begin) / size;
  const bool is_whole = tuned_.call.parts > 1 || elements * size <= kWindows * kWindowBytes;
  const int64_t windows = is_whole ? 1 : kWindows;
  const int64_t width = is_whole ? elements : kWindowBytes / size;
  io::HostTensor found = io::HostTensor::zeros({dtype, {windows * width}});
  for (int64_t window = 0; window < windows; ++window) {
    const int64_t first = is_whole ? 0 : (elements - width) * window / (windows - 1);
    device_.copy_to_host(found.data.data() + window * width * size,
                         static_cast<std::byte*>(addresses_[argument]) + declared.begin + first * size,
                         width * size, bench_.stream);
  }
  device_.synchronize(bench_.stream);
  return tuned_.call.parts > 1 ? sum_of_parts(found, tuned_.call.parts) : found;
}

double Trial::size_of_terms(int64_t result) const {
  const auto elements = [&](int64_t each) {
    return static_cast<double>(tuned_.buffer(each).type.elements());
  };
  double most = 0;
  for (const auto& [other, values] : expected_) {
    if (elements(other) > elements(result) && is_float(values.type.dtype))
      most = std::max(most, typical_size(values) * elements(other) / elements(result));
  }
  return most;
}

std::string Trial::check(const Algorithm& way) {
  std::vector<int64_t> results;
  for (const auto& [argument, sample] : samples_) {
    if (tuned_.launch.arguments[argument].access != plan::Access::read) results.push_back(argument);
  }
  for (const int64_t argument : results) fill(argument);
  // An earlier way's result must not pass for this one's.
  if (const auto& route = tuned_.call.library; route && plan::is_scratch(tuned_.call, route->arguments[2])) {
    const int64_t passed = route->arguments[2];
    samples_[passed] = sample_for(tuned_, passed);
    fill(passed);
    device_.synchronize(bench_.stream);
    samples_.erase(passed);
  }
  const bool has_run = way.queue(addresses_, bench_.stream);
  device_.synchronize(bench_.stream);
  if (!has_run) return "it refused to run";
  for (const int64_t argument : results) {
    io::HostTensor found = read(argument);
    if (!expected_.contains(argument)) {
      expected_[argument] = std::move(found);
    } else if (!agree(found, expected_[argument], size_of_terms(argument))) {
      return "its results differ from the kernel's";
    }
  }
  return "";
}

std::optional<double> Trial::time(const Algorithm& way, bool is_timed) const {
  const Driver& driver = device_.driver();
  driver.check(driver.begin_capture(bench_.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "capture a graph");
  bool is_queued = false;
  try {
    is_queued = way.queue(addresses_, bench_.stream);
  } catch (const std::exception&) {
    is_queued = false;  // The capture must still be ended.
  }
  CUgraph captured = nullptr;
  if (driver.end_capture(bench_.stream, &captured) != CUDA_SUCCESS) return std::nullopt;
  const std::shared_ptr<CUgraph_st> graph(captured, driver.graph_destroy);
  CUgraphExec made = nullptr;
  if (!is_queued || driver.graph_instantiate(&made, captured, 0) != CUDA_SUCCESS) return std::nullopt;
  const std::shared_ptr<CUgraphExec_st> instance(made, driver.graph_instance_destroy);
  if (!is_timed) return 0;

  double least = INFINITY;
  const auto deadline = std::chrono::steady_clock::now() + kEnoughTime;
  for (int run = 0; run < kMaxRuns && (run == 0 || std::chrono::steady_clock::now() < deadline); ++run) {
    device_.record(bench_.start, bench_.stream);
    driver.check(driver.graph_launch(made, bench_.stream), "launch a graph");
    device_.record(bench_.end, bench_.stream);
    device_.synchronize(bench_.end);
    float milliseconds = 0;
    driver.check(driver.event_elapsed_time(&milliseconds, bench_.start, bench_.end), "time a launch");
    least = std::min(least, 1e3 * milliseconds);
  }
  return least;
}

}  // namespace gradplan::runtime::cuda
