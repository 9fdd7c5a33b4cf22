#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <list>
#include <mutex>
#include <string>
#include <string_view>

namespace gradplan {

/// Ends a compilation whose monitor was told to cancel it.
class Cancelled : public std::exception {
 public:
  const char* what() const noexcept override { return "the compilation was cancelled"; }
};

/// Times the activities of one compilation. Other threads may ask what it is doing, and cancel it.
class CompileMonitor {
 public:
  /// While this lives, the calling thread's activities report to the monitor.
  class Attachment {
   public:
    explicit Attachment(CompileMonitor& monitor);
    Attachment(const Attachment&) = delete;
    Attachment& operator=(const Attachment&) = delete;
    ~Attachment();

   private:
    CompileMonitor* outer_;
  };

  void cancel() { is_cancelled_ = true; }
  /// The open activities from the outermost, such as "passes: chunk".
  std::string doing() const;
  /// A table of each activity's seconds and runs, with those within it indented below it.
  std::string timings() const;

 private:
  friend class Activity;
  friend void stop_if_cancelled();

  struct Record {
    std::string name;
    Record* outer = nullptr;
    std::chrono::duration<double> time{};
    int64_t runs = 0;
    std::list<Record> parts;
  };

  static void add_rows(const Record& record, int depth, std::string& table);

  std::atomic<bool> is_cancelled_ = false;
  mutable std::mutex mutex_;
  Record whole_;
  Record* open_ = &whole_;
};

/// A named part of a compilation, from here to the end of the scope. Throws Cancelled.
class Activity {
 public:
  explicit Activity(std::string_view name);
  Activity(const Activity&) = delete;
  Activity& operator=(const Activity&) = delete;
  ~Activity();

 private:
  CompileMonitor* monitor_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// For loops that may run long within one activity. Throws Cancelled.
void stop_if_cancelled();

}  // namespace gradplan
