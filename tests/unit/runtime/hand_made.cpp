#include "tests/unit/runtime/hand_made.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>

namespace gradplan::test {
namespace {

namespace fs = std::filesystem;
using namespace plan;

constexpr int64_t kLabels = 6;

template <class T>
T* as(void* address) {
  return static_cast<T*>(address);
}

void check_labels(void* const* arguments, void*, int64_t, int64_t) {
  const int32_t* labels = as<int32_t>(arguments[0]);
  const int32_t* bad =
      std::find_if(labels, labels + kLabels, [](int32_t label) { return label < 0 || label >= kCounts; });
  *as<Status>(arguments[1]) = bad == labels + kLabels ? Status{} : Status{1, bad - labels, *bad};
}

void total(void* const* arguments, void*, int64_t, int64_t) {
  *as<float>(arguments[1]) = std::reduce(as<float>(arguments[0]), as<float>(arguments[0]) + kCounts);
}

void scale(void* const* arguments, void*, int64_t, int64_t) {
  *as<float>(arguments[2]) = *as<float>(arguments[0]) * *as<float>(arguments[1]);
}

/// One tile for each count.
void tally(void* const* arguments, void* scratch, int64_t first_tile, int64_t end_tile) {
  if (as<Status>(arguments[2])->check != 0) return;
  auto* labels = as<int32_t>(scratch);
  std::copy_n(as<int32_t>(arguments[0]), kLabels, labels);
  for (int64_t tile = first_tile; tile < end_tile; ++tile) {
    as<float>(arguments[3])[tile] +=
        *as<float>(arguments[1]) * static_cast<float>(std::count(labels, labels + kLabels, tile));
  }
}

template <class T>
void append(std::vector<std::byte>& bytes, const T& value) {
  const auto added = std::as_bytes(std::span(&value, 1));
  bytes.insert(bytes.end(), added.begin(), added.end());
}

}  // namespace

testing::AssertionResult mentions(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" does not mention \"" << part << '"';
}

TemporaryFolder::TemporaryFolder() : path_(fs::temp_directory_path() / "gradplan-test-XXXXXX") {
  internal_check(mkdtemp(path_.data()) != nullptr, "cannot make a temporary folder");
}

TemporaryFolder::~TemporaryFolder() { fs::remove_all(path_); }

std::string TemporaryFolder::write(const std::string& name, const std::string& contents) const {
  const fs::path file = fs::path(path_) / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}

std::vector<std::string> TemporaryFolder::list() const {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(path_)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

void complete_arguments(Variant& variant) {
  std::vector<int64_t> writes(variant.buffers.size());
  for (Launch& launch : variant.launches) {
    for (Argument& argument : launch.arguments) {
      argument.end = variant.buffers[argument.buffer].bytes;
      argument.version = writes[argument.buffer];
    }
    for (const Argument& argument : launch.arguments) {
      if (argument.access != Access::read) writes[argument.buffer] = argument.version + 1;
    }
  }
}

Plan counting_plan_without_code(Target target) {
  using enum Access;
  enum BufferIndex : uint8_t { label, status, counts, total, half, lr, step };
  const Location origin{"model.json", 7, "loss"};
  Variant count{
      .inputs = {{"label", {DType::i32, {2, 3}}, {3, 1}}},
      .outputs = {{"total", {DType::f32, {}}, {}}},
      .buffers = {{.name = "label", .space = Space::input, .bytes = kLabels * 4},
                  {.name = "status", .space = Space::status, .bytes = sizeof(Status)},
                  {.name = "counts", .space = Space::state, .slot = 0, .bytes = kCounts * 4},
                  {.name = "total", .space = Space::output, .bytes = 4},
                  {.name = "half", .space = Space::constant, .offset = 4, .bytes = 4},
                  {.name = "lr", .space = Space::state, .slot = 1, .bytes = 4},
                  {.name = "step", .offset = 256, .bytes = 4, .first = 2, .last = 3, .origin = origin}},
      .launches = {{.action = KernelCall{0}, .arguments = {{label, read}, {status, write}}},
                   {.action = KernelCall{1}, .arguments = {{counts, read}, {total, write}}, .flops = 4},
                   {.action = KernelCall{2},
                    .arguments = {{half, read}, {lr, read}, {step, write}},
                    .flops = 1},
                   {.action = KernelCall{3},
                    .arguments = {{label, read}, {step, read}, {status, read}, {counts, read_write}},
                    .flops = 10,
                    .origin = origin}},
      .checks = {{"label", {2, 3}, kCounts, origin}},
      .commit_point = 1,
      .live_bytes = 4,
      .sizes = {{"batch", 2}}};
  complete_arguments(count);
  Plan plan{
      .target = target,
      .arch = target == Target::cpu ? "x86-64" : "sm_80",
      .max_threads = 3,
      .arena_bytes = 512,
      .state = {{{"counts", {DType::f32, {kCounts}}, StateRole::parameter}, {1}},
                {{"lr", {DType::f32, {}}, StateRole::hyperparameter, {.a = 2}}, {}}},
      .kernels = {{.name = "check", .block_threads = 1},
                  {.name = "total", .block_threads = 1},
                  {.name = "scale", .block_threads = 1},
                  {.name = "tally", .tiles = kCounts, .scratch_bytes = kLabels * 4, .block_threads = 1}},
      .entries = {{"count", {count}}, {"idle", {{}}}}};
  append(plan.constants, std::array{-1.0F, 0.5F});
  return plan;
}

std::shared_ptr<const Plan> share(Plan plan) { return std::make_shared<Plan>(std::move(plan)); }

float count(runtime::Instance& instance, const Labels& labels) {
  float total = -1;
  instance.run(0, 0, std::array<const void*, 1>{labels.data()}, std::array<void*, 1>{&total});
  return total;
}

Plan counting_plan() {
  Plan plan = counting_plan_without_code(Target::cpu);
  plan.cpu_features = {"sse2"};
  auto kernel = plan.kernels.begin();
  for (const CpuKernelFunction function : {check_labels, total, scale, tally}) {
    kernel++->code_offset = std::ssize(plan.code);
    append(plan.code, std::array<uint8_t, 2>{0x48, 0xb8});  // mov rax, function
    append(plan.code, function);
    append(plan.code, std::array<uint8_t, 2>{0xff, 0xe0});  // jmp rax
  }
  return plan;
}

}  // namespace gradplan::test
