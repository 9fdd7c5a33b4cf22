#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "plan/launches.h"
#include "plan/memory_use.h"
#include "plan/peak.h"
#include "plan/report/by_line.h"
#include "plan/report/report.h"
#include "plan/report/totals.h"
#include "plan/savings.h"
#include "support/module_name.h"
#include "support/units.h"

namespace gradplan::plan {
namespace {

std::string slots_text(const std::vector<Slot>& slots) {
  std::string text;
  for (const Slot& slot : slots) text += (text.empty() ? "" : ", ") + slot.name + ": " + to_string(slot.type);
  return text.empty() ? "none" : text;
}

/// A row for each of the largest shares, and one for the rest.
std::string shares_text(const std::vector<LineShare>& shares, int64_t whole,
                        std::string (*format_amount)(int64_t),
                        const std::function<std::string(const LineShare&)>& name_largest) {
  constexpr size_t kRows = 8;
  const auto figures = [&](int64_t amount) {
    return fmt::format(
        "    {:>9}  {:>5.1f}%  ", format_amount(amount),
        100 * static_cast<double>(amount) / static_cast<double>(std::max({whole, amount, int64_t{1}})));
  };
  const auto shown = std::span(shares).first(shares.size() <= kRows ? shares.size() : kRows - 1);
  size_t width = 0;
  for (const LineShare& share : shown) width = std::max(width, share.source.size());
  std::string text;
  for (const LineShare& share : shown) {
    text += fmt::format("{}{:<{}}  {}{}\n", figures(share.amount), share.source, width, name_largest(share),
                        share.parts > 1 ? fmt::format(" and {} more", share.parts - 1) : "");
  }
  if (shown.size() == shares.size()) return text;
  int64_t rest = 0;
  for (const LineShare& share : std::span(shares).subspan(shown.size()))
    rest += std::min(share.amount, INT64_MAX - rest);
  return text + fmt::format("{}{} more lines\n", figures(rest), shares.size() - shown.size());
}

std::string peak_text(const Variant& variant) {
  const std::vector<LineShare> shares = peak_by_line(variant);
  if (shares.empty()) return "";
  const int64_t launch = peak_of(variant).launch;
  return fmt::format("  at the peak, in launch {} ({}), the arena holds\n", launch,
                     source_line(variant.launches[launch].origin)) +
         shares_text(shares, variant.live_bytes, format_bytes, [&](const LineShare& share) {
           const Buffer& largest = variant.buffers[share.largest];
           return with_module(largest.name + ": " + to_string(largest.type), largest.origin);
         });
}

std::string recomputation_text(const Plan& plan, const Variant& variant, const StepTotals& totals) {
  const std::vector<LineShare> shares = recomputation_by_line(variant);
  if (shares.empty()) return "";
  return "  recomputed operations, and their part of the step\n" +
         shares_text(
             shares, totals.flops, [](int64_t flops) { return format_quantity(static_cast<double>(flops)); },
             [&](const LineShare& share) {
               const Launch& largest = variant.launches[share.largest];
               return with_module(std::string(name_of(plan, largest)), largest.origin);
             });
}

std::string variant_text(const Plan& plan, const Entry& entry, const Variant& variant) {
  const StepTotals totals(plan, variant);
  std::string text = "\nentry " + title_of(entry, variant);
  text += fmt::format("\n  inputs   {}\n  outputs  {}\n", slots_text(variant.inputs),
                      slots_text(variant.outputs));
  text += fmt::format("  step     {} on {}, {} operations", counted(totals.launches, "kernel"),
                      counted(totals.streams, "stream"), format_quantity(static_cast<double>(totals.flops)));
  if (totals.recomputed_flops > 0) {
    text += fmt::format(" ({} recomputed)", format_quantity(static_cast<double>(totals.recomputed_flops)));
  }
  text += fmt::format(", at most {} of the arena live\n", format_bytes(variant.live_bytes));
  if (totals.collectives > 0) {
    text += fmt::format("  exchange {}, in which a replica sends {}\n",
                        counted(totals.collectives, "collective"), format_bytes(totals.sent_bytes));
  }
  if (totals.copied_bytes > 0)
    text += fmt::format("  copies   {} to and from the host\n", format_bytes(totals.copied_bytes));
  for (size_t index = 0; index < variant.pauses.size(); ++index) {
    const Pause& pause = variant.pauses[index];
    text += fmt::format("  pause {:<2} {} ({}), before launch {}\n", index + 1, pause.name,
                        source_line(pause.origin), pause.launch);
  }
  return text + peak_text(variant) + recomputation_text(plan, variant, totals);
}

std::string state_text(const Plan& plan) {
  size_t width = 0;
  int64_t trained = 0;
  int64_t optimizer_tensors = 0;
  std::vector<const StateVariable*> listed;
  std::string hyperparameters;
  for (const StateSlot& slot : plan.state) {
    const StateVariable& variable = slot.variable;
    if (variable.role == StateRole::parameter) trained += variable.whole_type().elements();
    if (variable.role == StateRole::optimizer) ++optimizer_tensors;
    if (variable.role == StateRole::hyperparameter) {
      hyperparameters += fmt::format("  {} = {}\n", variable.name, variable.initializer.a);
    }
    if (variable.role == StateRole::parameter || variable.role == StateRole::buffer) {
      listed.push_back(&variable);
      width = std::max(width, variable.name.size());
    }
  }
  std::string text = fmt::format("\nstate: {}, {}\n", counted(trained, "trained value"),
                                 counted(optimizer_tensors, "optimizer tensor"));
  for (const StateVariable* variable : listed) {
    text += fmt::format("  {:<{}}  {:<9}  {}\n", variable->name, width, to_string(variable->role),
                        to_string(variable->whole_type()));
  }
  return hyperparameters.empty() ? text
                                 : text + "\nhyperparameters (change them with --set)\n" + hyperparameters;
}

}  // namespace

std::string title_of(const Entry& entry, const Variant& variant) {
  std::string title = entry.name;
  for (const auto& [input, least, most] : variant.ranges)
    title += fmt::format(" {}={}..{}", variant.inputs[input].name, least, most);
  for (const Size& size : variant.sizes) title += fmt::format(" {}={}", size.name, size.value);
  return title;
}

std::string report_text(const Plan& plan) {
  const MemoryUse use = memory_use(plan);
  std::string text = fmt::format("target: {} {}", target_name(plan.target), plan.arch);
  if (plan.target == Target::cpu) text += ", up to " + counted(plan.max_threads, "thread");
  if (plan.replicas > 1) text += fmt::format(", in each of {} replicas", plan.replicas);
  text += fmt::format(", {} of code\n\npeak memory: {}\n", format_bytes(std::ssize(plan.code)),
                      format_bytes(use.total()));
  for (const auto& [label, bytes] : use.parts()) {
    text += fmt::format("  {:<18}  {:>9}\n", label, format_bytes(bytes));
  }
  if (host_bytes(plan) > 0) text += fmt::format("host memory: {}\n", format_bytes(host_bytes(plan)));
  if (const std::vector<std::string> lines = describe_savings(plan); !lines.empty())
    text += fmt::format("\nto save memory, it has\n  {}\n", fmt::join(lines, "\n  "));
  if (!plan.state.empty()) text += state_text(plan);
  for (const Entry& entry : plan.entries) {
    for (const Variant& variant : entry.variants) text += variant_text(plan, entry, variant);
  }
  return text;
}

}  // namespace gradplan::plan
