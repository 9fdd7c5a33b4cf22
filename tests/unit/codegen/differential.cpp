#include "tests/unit/codegen/differential.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>

#include "driver/driver.h"
#include "ir/ops.h"
#include "ir/regions.h"
#include "ir/text/text.h"
#include "plan/memory_use.h"
#include "runtime/cpu/features.h"
#include "runtime/instance.h"
#include "support/budget_error.h"
#include "support/failed_condition.h"
#include "tests/unit/codegen/host_run.h"

namespace gradplan::test {
namespace {

constexpr int kMaxThreads = 3;

/// Bytes that read as NaN, and that begin or end at a page which faults.
class FencedMemory {
 public:
  FencedMemory(int64_t bytes, bool at_start) : mapped_bytes_(round_up(bytes, page()) + 2 * page()) {
    void* pages = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    internal_check(pages != MAP_FAILED, "cannot map {} bytes", mapped_bytes_);
    mapped_ = static_cast<std::byte*>(pages);
    const std::span open(mapped_ + page(), round_up(bytes, page()));
    mprotect(open.data(), open.size(), PROT_READ | PROT_WRITE);
    std::ranges::fill(open, std::byte{0xff});
    view = at_start ? open.first(bytes) : open.last(bytes);
  }
  FencedMemory(const FencedMemory&) = delete;
  FencedMemory& operator=(const FencedMemory&) = delete;
  ~FencedMemory() { munmap(mapped_, mapped_bytes_); }

  std::span<std::byte> view;

 private:
  static int64_t page() { return sysconf(_SC_PAGESIZE); }

  int64_t mapped_bytes_;
  std::byte* mapped_ = nullptr;
};

struct Run {
  HostTensors tensors;
  std::string failure;

  bool operator==(const Run&) const = default;
};

std::string describe(const plan::Variant& variant, const plan::Status& status) {
  const plan::Check& check = variant.checks.at(status.check - 1);
  const std::string place = fmt::format(" at position {}", status.position);
  return check.shows ? describe_failed_condition(check.subject, *check.shows, status.value, place)
                     : fmt::format("{} {}{} is out of range", check.subject, status.value, place);
}

/// Abandons one run at the last pause, and then stops another at each. A pause's output is taken there.
Run run_with_pauses(const std::string& text, const std::shared_ptr<const plan::Plan>& plan,
                    const Reference& reference, int threads) {
  const plan::Variant& variant = plan->entries[0].variants[0];
  const auto pauses = static_cast<int>(variant.pauses.size());
  HostRun host(text, plan, {.threads = threads});
  host.set(reference.state);
  host.set(reference.inputs);
  Run run;
  try {
    host.run(0, pauses);
    for (const plan::Slot& slot : variant.outputs)
      std::ranges::fill(host.tensors[slot.name].data, std::byte{0xff});
    for (int pause = 0; pause < pauses; ++pause) {
      host.run(pause, pause + 1);
      run.tensors[variant.pauses[pause].name] = host.tensors.at(variant.pauses[pause].name);
    }
    host.run(pauses, 0);
    for (const plan::Slot& slot : variant.outputs) run.tensors.emplace(slot.name, host.tensors[slot.name]);
  } catch (const runtime::DataError& error) {
    run = {.failure = describe(variant, error.status())};
  }
  for (const auto& entry : reference.state) run.tensors[entry.first] = host.tensors.at(entry.first);
  return run;
}

Run run_plan(const std::string& text, const std::shared_ptr<const plan::Plan>& plan,
             const Reference& reference, int threads) {
  if (!plan->entries[0].variants[0].pauses.empty()) return run_with_pauses(text, plan, reference, threads);
  std::deque<FencedMemory> memory;
  const auto allocate = [&](int64_t bytes) {
    return memory.emplace_back(bytes, threads % 2 == 0).view.data();
  };
  runtime::Options options{.threads = threads};
  if (plan->target == plan::Target::cpu) {
    options.bound_arena = allocate(round_up(plan->arena_bytes, plan::alignment(plan->target)));
    for (const auto& [name, tensor] : reference.state)
      options.bound_state[name] = allocate(tensor.type.bytes());
  }
  runtime::Instance instance(plan, options);
  for (const auto& [name, tensor] : reference.state) instance.write_state(name, to_host(tensor));

  const plan::Variant& variant = plan->entries[0].variants[0];
  std::vector<const void*> inputs;
  for (const plan::Slot& slot : variant.inputs) {
    const io::HostTensor host = to_host(reference.inputs.at(slot.name));
    inputs.push_back(std::memcpy(allocate(slot.type.bytes()), host.data.data(), host.data.size()));
  }
  std::vector<void*> outputs;
  outputs.reserve(variant.outputs.size());
  for (const plan::Slot& slot : variant.outputs) outputs.push_back(allocate(slot.type.bytes()));

  Run run;
  try {
    instance.run(0, 0, inputs, outputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const plan::Slot& slot = variant.outputs[i];
      run.tensors[slot.name] =
          io::HostTensor::from_strided(slot.type, static_cast<const std::byte*>(outputs[i]), slot.strides);
    }
  } catch (const runtime::DataError& error) {
    run.failure = describe(variant, error.status());
  }
  for (const auto& entry : reference.state) run.tensors[entry.first] = instance.read_state(entry.first);
  return run;
}

std::vector<CompileOptions> find_targets() {
  std::vector<CompileOptions> targets{{.target = "cpu", .arch = "x86-64-v3", .max_threads = kMaxThreads}};
  if (std::ranges::all_of(std::array{"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
                          cpu_supports))
    targets.push_back({.target = "cpu",
                       .arch = cpu_supports("avx512bf16") ? "x86-64-v4-bf16" : "x86-64-v4",
                       .max_threads = kMaxThreads});
#ifdef SIMULATED_DRIVER
  setenv("GRADPLAN_CUDA_DRIVER", SIMULATED_DRIVER, 1);
  setenv("GRADPLAN_CUBLASLT", SIMULATED_CUBLASLT, 1);
  setenv("GRADPLAN_CUDNN", SIMULATED_CUDNN, 1);
  setenv("GRADPLAN_CACHE_DIR", "/dev/null", 0);  // So that every run has its own trials.
  targets.push_back({.target = "cuda", .arch = "sm_80"});
#endif
  return targets;
}

}  // namespace

std::string program_text(const std::function<void(ir::Module&, ir::Builder&)>& build) {
  ir::Module module;
  ir::Builder builder(module.add_function("step"));
  build(module, builder);
  return ir::print(module, {.locations = false});
}

CompileOptions on_a_small_gpu(CompileOptions options) {
  options.costs.insert({{"multiprocessors", 1},
                        {"launch_cycles", 0},
                        {"latency_cycles", 0},
                        {"min_sorted_terms", 2},
                        {"small_work", 16}});
  return options;
}

CompileOptions with_every_rewrite(CompileOptions options) {
  options.costs.insert({{"min_winograd_gain", 0},
                        {"min_winograd_channels", 1},
                        {"min_band_rows", 1},
                        {"min_narrowed_bytes", 0},
                        {"min_table_rows", 1},
                        {"min_placed_parts", 2},
                        {"chunk_overhead", 1e9},
                        {"recompute_price", 256},
                        {"recompute_share", 3},
                        {"min_saved_bytes", 0},
                        {"nests_scans", 1}});
  return options.target == "cuda" ? on_a_small_gpu(options) : options;
}

bool has_every_rewrite(const CompileOptions& options) { return options.costs.contains("min_winograd_gain"); }

ir::Module fused_module(const std::string& text, const CompileOptions& target) {
  ir::Module module = ir::parse(text, "test.gpir");
  for (const auto& function : module.functions) {
    for (ir::Op* op : ir::all_ops(function->body)) {
      if (has_every_rewrite(target) && op->def->kind == ir::OpKind::contraction && !op->is(ir::kDot))
        op->attributes.set("winograd", int64_t{1});
    }
  }
  return driver::Compiler(target).optimize(std::move(module));
}

BudgetRange budget_range(const std::string& text, CompileOptions target) {
  target.memory_budget.reset();
  BudgetRange range{.ample =
                        plan::peak_bytes(driver::Compiler(target).without_code(fused_module(text, target)))};
  try {
    target.memory_budget = 0;
    fused_module(text, target);
  } catch (const BudgetError& refusal) {
    range.smallest = refusal.minimum_bytes();
  }
  return range;
}

const std::vector<CompileOptions>& runnable_targets() {
  static const std::vector<CompileOptions> targets = find_targets();
  return targets;
}

std::string find_difference(const std::string& text, const Reference& reference,
                            const CompileOptions& target) {
  const auto plan =
      std::make_shared<const plan::Plan>(driver::Compiler(target).generate(fused_module(text, target)));
  const Run run = run_plan(text, plan, reference, 1);
  if (run.failure != reference.outcome.failure)
    return fmt::format("the failed check is '{}', not '{}'", run.failure, reference.outcome.failure);
  if (run.tensors.size() != reference.outcome.tensors.size()) return "the number of tensors differs";
  const double bound = run.failure.empty() ? reference.bound : 0;
  for (const auto& [name, expected] : reference.outcome.tensors) {
    if (reference.ill_conditioned.contains(name)) continue;
    const std::string mismatch = find_mismatch(from_host(run.tensors.at(name)), expected, bound);
    if (!mismatch.empty()) return fmt::format("in {}, {}", name, mismatch);
  }
  for (int threads = 2; target.target == "cpu" && threads <= kMaxThreads; ++threads) {
    if (run_plan(text, plan, reference, threads) != run)
      return fmt::format("{} threads give other bits than 1", threads);
  }
  return "";
}

void expect_matches(const std::string& text, const Reference& reference, const CompileOptions& target) {
  SCOPED_TRACE(target.arch);
  try {
    EXPECT_EQ(find_difference(text, reference, target), "");
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

Attempts try_every_target(const std::string& text) {
  Attempts attempts;
  for (const CompileOptions& target :
       {CompileOptions{.arch = "x86-64-v3"}, CompileOptions{.arch = "x86-64-v4-bf16"},
        CompileOptions{.target = "cuda"}}) {
    try {
      driver::Compiler(target).generate(fused_module(text, target));
    } catch (const UserError& error) {
      attempts.refusal = error.what();
    } catch (const std::exception& error) {
      attempts.fault = fmt::format("{}: {}", target.arch, error.what());
    }
  }
  return attempts;
}

std::string expect_plan_or_refusal(const std::string& text) {
  const Attempts attempts = try_every_target(text);
  EXPECT_EQ(attempts.fault, "");
  return attempts.refusal;
}

}  // namespace gradplan::test
