#include "support/compile_monitor.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace gradplan {
namespace {

thread_local CompileMonitor* attached = nullptr;

}  // namespace

CompileMonitor::Attachment::Attachment(CompileMonitor& monitor) : outer_(std::exchange(attached, &monitor)) {}

CompileMonitor::Attachment::~Attachment() { attached = outer_; }

std::string CompileMonitor::doing() const {
  const std::scoped_lock lock(mutex_);
  std::string text;
  for (const Record* record = open_; record != &whole_; record = record->outer)
    text.insert(0, text.empty() ? record->name : record->name + ": ");
  return text;
}

std::string CompileMonitor::timings() const {
  const std::scoped_lock lock(mutex_);
  std::string table = " Seconds    Runs  Activity\n";
  add_rows(whole_, 0, table);
  double total = 0;
  for (const Record& part : whole_.parts) total += part.time.count();
  return table + fmt::format("{:8.3f}          total\n", total);
}

void CompileMonitor::add_rows(const Record& record, int depth, std::string& table) {
  for (const Record& part : record.parts) {
    table += fmt::format("{:8.3f} {:7}  {:{}}{}\n", part.time.count(), part.runs, "", 2 * depth, part.name);
    add_rows(part, depth + 1, table);
  }
}

Activity::Activity(std::string_view name) : monitor_(attached) {
  if (monitor_ == nullptr) return;
  stop_if_cancelled();
  const std::scoped_lock lock(monitor_->mutex_);
  auto& parts = monitor_->open_->parts;
  auto record = std::ranges::find(parts, name, &CompileMonitor::Record::name);
  if (record == parts.end())
    record = parts.insert(record, {.name = std::string(name), .outer = monitor_->open_});
  monitor_->open_ = &*record;
}

Activity::~Activity() {
  if (monitor_ == nullptr) return;
  const std::scoped_lock lock(monitor_->mutex_);
  CompileMonitor::Record& record = *monitor_->open_;
  record.time += std::chrono::steady_clock::now() - start_;
  ++record.runs;
  monitor_->open_ = record.outer;
}

void stop_if_cancelled() {
  if (attached != nullptr && attached->is_cancelled_) throw Cancelled();
}

}  // namespace gradplan
