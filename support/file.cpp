#include "support/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "support/error.h"

namespace gradplan {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* verb, const std::string& path, int error = errno) {
  user_error("cannot {} '{}': {}", verb, path, std::generic_category().message(error));
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

std::vector<std::byte> read_to_end(const Descriptor& file, const std::string& path) {
  constexpr size_t kChunk = size_t{1} << 16;
  std::vector<std::byte> bytes;
  size_t filled = 0;
  while (true) {
    bytes.resize(filled + kChunk);
    const ssize_t count = read(file.get(), bytes.data() + filled, kChunk);
    if (count == 0) break;
    if (count > 0) filled += count;
    user_check(filled <= max_held_bytes(), "'{}' is too long to hold in memory; give a regular file", path);
    if (count < 0 && errno != EINTR) fail("read", path);
  }
  bytes.resize(filled);
  return bytes;
}

ByteSink sink_into(const Descriptor& file, const std::string& path) {
  return [&](std::span<const std::byte> rest) {
    while (!rest.empty()) {
      const ssize_t count = write(file.get(), rest.data(), rest.size());
      if (count > 0) rest = rest.subspan(count);
      if (count < 0 && errno != EINTR) fail("write", path);
    }
  };
}

/// The path with links followed, so that a rename replaces a link's file and not the link.
fs::path resolve(const std::string& path) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? fs::path(path) : resolved;
}

bool is_device_or_pipe(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode);
}

/// A new file beside `path` that is removed again unless it takes that path's place. Where the system allows,
/// it has no name until it is whole, so that not even `kill -9` leaves part of it behind.
class Replacement {
 public:
  explicit Replacement(const std::string& path) : path_(path), target_(resolve(path)), file_(create()) {}
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement() {
    if (!temporary_.empty()) unlink(temporary_.c_str());
  }

  const Descriptor& file() const { return file_; }

  void commit() {
    if (struct stat old{}; stat(target_.c_str(), &old) == 0) fchmod(file_.get(), old.st_mode & ACCESSPERMS);
    if (fsync(file_.get()) != 0) fail("write", path_);
    if (temporary_.empty()) {
      const std::string link = fmt::format("{}/{}", kOpenFiles, file_.get());
      take_name([&](const char* name) {
        return linkat(AT_FDCWD, link.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW);
      });
    }
    if (rename(temporary_.c_str(), target_.c_str()) != 0) fail("write", path_);
    temporary_.clear();
    // Makes the rename durable. Some file systems cannot, and the file is whole either way.
    const Descriptor folder(open(target_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (folder.get() >= 0) fsync(folder.get());
  }

 private:
  int create() {
    if (path_.empty()) fail("write", path_, ENOENT);
    if (std::error_code ignored; fs::is_directory(target_, ignored)) fail("write", path_, EISDIR);
    if (access(kOpenFiles, F_OK) == 0) {
      const int number = open(target_.parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, DEFFILEMODE);
      if (number >= 0) return number;
    }
    return take_name(
        [](const char* name) { return open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE); });
  }

  /// Tries names until the system call `make` finds a free one, and gives its result.
  int take_name(const std::function<int(const char*)>& make) {
    for (int attempt = 0;; ++attempt) {
      const fs::path name = target_.parent_path() / fmt::format(".gradplan-{}-{}.tmp", getpid(), attempt);
      const int result = make(name.c_str());
      if (result < 0 && errno == EEXIST) continue;
      if (result < 0) fail("write", path_);
      temporary_ = name;
      return result;
    }
  }

  static constexpr const char* kOpenFiles = "/proc/self/fd";

  std::string path_;
  fs::path target_;
  fs::path temporary_;
  Descriptor file_;
};

}  // namespace

size_t max_held_bytes() {
  static const size_t limit = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2;
  return limit;
}

SharedBytes map_file(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) fail("read", path);
  if (!S_ISREG(status.st_mode) || status.st_size == 0) return SharedBytes::from(read_to_end(file, path));
  const auto size = static_cast<size_t>(status.st_size);
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address == MAP_FAILED) fail("read", path);
  return {{static_cast<const std::byte*>(address), size},
          std::shared_ptr<void>(address, [size](void* start) { munmap(start, size); }),
          /*is_mapped=*/true};
}

void write_file_atomically(const std::string& path, const std::function<void(const ByteSink&)>& produce) {
  if (is_device_or_pipe(path)) {
    const Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (file.get() < 0) fail("write", path);
    produce(sink_into(file, path));
    return;
  }
  Replacement replacement(path);
  produce(sink_into(replacement.file(), path));
  replacement.commit();
}

void write_file_atomically(const std::string& path, std::span<const std::span<const std::byte>> pieces) {
  write_file_atomically(path, [&](const ByteSink& sink) {
    for (const std::span<const std::byte> piece : pieces) sink(piece);
  });
}

void write_file_atomically(const std::string& path, std::span<const std::byte> contents) {
  write_file_atomically(path, std::span<const std::span<const std::byte>>(&contents, 1));
}

void write_standard_output(std::string_view text) {
  const bool written =
      std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  if (!written && errno != EPIPE) user_error("cannot write to standard output: {}", std::strerror(errno));
}

void check_writable(const std::string& path) {
  if (is_device_or_pipe(path)) return;
  const Replacement trial(path);
}

bool is_same_file(const std::string& a, const std::string& b) {
  return !is_device_or_pipe(a) && resolve(a) == resolve(b);
}

}  // namespace gradplan
