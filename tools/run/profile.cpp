#include "tools/run/profile.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

#include "tools/run/limits.h"

namespace gradplan::run {
namespace {

constexpr size_t kListedRows = 30;

struct Library {
  const char* key;
  const char* name;
  const char* work;
};
constexpr std::array kLibraries{Library{"cublaslt", "cuBLASLt", "products"},
                                Library{"cudnn", "cuDNN", "convolutions"}};

/// What some launches do in one step.
struct Row {
  std::string kernel;
  std::string source;
  double launches = 0;
  double seconds = 0;
  double flops = 0;
  double bytes = 0;
  double least_seconds = 0;                               ///< At the machine's limits.
  std::array<double, kLibraries.size()> offered{};        ///< The launches that each library could run,
  std::array<double, kLibraries.size()> library_calls{};  ///< and those that it ran.

  void add(const Row& other) {
    launches += other.launches;
    seconds += other.seconds;
    flops += other.flops;
    bytes += other.bytes;
    least_seconds += other.least_seconds;
    for (size_t i = 0; i < kLibraries.size(); ++i) {
      offered.at(i) += other.offered.at(i);
      library_calls.at(i) += other.library_calls.at(i);
    }
  }
};

/// A row for each launch of the plan, with the median of its times, so that a cold first step does not count.
std::vector<Row> launches_in(std::string_view trace_json) {
  const nlohmann::json trace = nlohmann::json::parse(trace_json);
  std::map<std::pair<int64_t, std::string>, std::vector<const nlohmann::json*>> runs;
  for (const nlohmann::json& event : trace.at("traceEvents"))
    runs[{event.at("args").at("launch"), event.at("name")}].push_back(&event);
  size_t steps = SIZE_MAX;
  for (const auto& events : runs | std::views::values) steps = std::min(steps, events.size());

  std::vector<Row> rows;
  for (auto& events : runs | std::views::values) {
    const auto middle = events.begin() + (std::ssize(events) - 1) / 2;
    std::ranges::nth_element(events, middle, {},
                             [](const nlohmann::json* event) { return event->at("dur").get<double>(); });
    const nlohmann::json& event = **middle;
    const nlohmann::json& arguments = event.at("args");
    const double count = std::floor(static_cast<double>(events.size()) / static_cast<double>(steps));
    rows.push_back({event.at("name"), arguments.at("source"), count,
                    count * event.at("dur").get<double>() / 1e6, count * arguments.at("flops").get<double>(),
                    count * arguments.at("bytes").get<double>()});
    for (size_t i = 0; i < kLibraries.size(); ++i) {
      if (arguments.contains(kLibraries.at(i).key)) rows.back().offered.at(i) = count;
      if (arguments.value(kLibraries.at(i).key, false)) rows.back().library_calls.at(i) = count;
    }
  }
  return rows;
}

std::string line_of(const Row& row, const Row& step) {
  const std::string share =
      step.least_seconds > 0 ? fmt::format("{:.0f}%", 100 * row.least_seconds / row.seconds) : "-";
  return fmt::format("{:>9.3f} {:>5.1f}% {:>8.0f} {:>8.1f} {:>7.1f} {:>8}  {:<24} {}\n", 1e3 * row.seconds,
                     100 * row.seconds / step.seconds, row.launches, row.flops / row.seconds / 1e9,
                     row.bytes / row.seconds / 1e9, share, row.kernel, row.source);
}

}  // namespace

std::string profile_text(const plan::Plan& plan, std::string_view trace_json, int threads) {
  std::vector<Row> launches = launches_in(trace_json);
  if (launches.empty()) return "no kernel has run\n";
  std::string text;
  if (plan.target == plan::Target::cpu) {
    const double flop_rate = measure_flop_rate(plan.arch.starts_with("x86-64-v4"), threads);
    const double byte_rate = measure_byte_rate(threads);
    text = fmt::format("limits: {:.0f} GFLOP/s in f32, and {:.1f} GB/s to and from memory\n", flop_rate / 1e9,
                       byte_rate / 1e9);
    // A launch that finds its data in cache can beat the memory, and is then taken to be at its limit.
    for (Row& row : launches)
      row.least_seconds = std::min(std::max(row.flops / flop_rate, row.bytes / byte_rate), row.seconds);
  }
  Row step{.kernel = "step"};
  std::map<std::pair<std::string, std::string>, Row> kernels;
  for (const Row& row : launches) {
    kernels.try_emplace({row.kernel, row.source}, Row{row.kernel, row.source}).first->second.add(row);
    step.add(row);
  }
  for (size_t i = 0; i < kLibraries.size(); ++i) {
    if (step.offered.at(i) == 0) continue;
    text += fmt::format("{} ran {} of the {} {} that are meant for it\n", kLibraries.at(i).name,
                        step.library_calls.at(i), step.offered.at(i), kLibraries.at(i).work);
  }
  std::vector<Row> rows;
  for (Row& row : kernels | std::views::values) rows.push_back(std::move(row));
  std::ranges::stable_sort(rows, std::greater<>(), &Row::seconds);
  if (rows.size() > kListedRows) {
    Row rest{.kernel = fmt::format("{} others", rows.size() - kListedRows)};
    for (const Row& row : rows | std::views::drop(kListedRows)) rest.add(row);
    rows.resize(kListedRows);
    rows.push_back(rest);
  }
  text += fmt::format("{:>9} {:>6} {:>8} {:>8} {:>7} {:>8}  {:<24} {}\n", "ms", "share", "launches",
                      "GFLOP/s", "GB/s", "of limit", "kernel", "source");
  for (const Row& row : rows) text += line_of(row, step);
  return text + line_of(step, step);
}

}  // namespace gradplan::run
