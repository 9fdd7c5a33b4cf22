#include "simulator/nccl/clique.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <thread>

#include "simulator/fault.h"

namespace gradplan::simulator {
namespace {

using Clock = std::chrono::steady_clock;

/// How long a rank may keep the others waiting before that counts as a deadlock.
std::chrono::duration<double> patience() {
  const char* seconds = std::getenv("GRADPLAN_SIMULATOR_NCCL_PATIENCE");
  return std::chrono::duration<double>(seconds != nullptr ? std::strtod(seconds, nullptr) : 300);
}

void rest(Clock::time_point since) {
  std::this_thread::sleep_for(
      std::min<Clock::duration>((Clock::now() - since) / 4, std::chrono::milliseconds(20)));
}

void must(bool has_succeeded, const char* what) {
  if (!has_succeeded) throw std::system_error(errno, std::generic_category(), what);
}

void write_at(int file, off_t offset, std::span<const std::byte> bytes) {
  must(pwrite(file, bytes.data(), bytes.size(), offset) == std::ssize(bytes), "write for the other ranks");
}

void read_at(int file, off_t offset, std::span<std::byte> bytes) {
  must(pread(file, bytes.data(), bytes.size(), offset) == std::ssize(bytes), "read from another rank");
}

bool is_alive(int file) {
  if (flock(file, LOCK_SH | LOCK_NB) != 0) return true;
  flock(file, LOCK_UN);
  return false;
}

}  // namespace

/// The description and the bytes follow it.
struct Clique::Header {
  uint64_t arrivals =
      0;  ///< Two for each meeting: when its bytes are there, and when it has read the others'.
  uint64_t description_bytes = 0;
  uint64_t bytes = 0;
};

std::string Clique::make_folder() {
  std::string path = std::filesystem::temp_directory_path() / "gradplan-nccl-XXXXXX";
  must(mkdtemp(path.data()) != nullptr, "make a folder for the ranks");
  return path;
}

Clique::Clique(const std::string& folder, int rank, int size) : rank_(rank), files_(size, -1) {
  const auto path_of = [&](int each) { return fmt::format("{}/{}", folder, each); };
  const std::string unready = path_of(rank) + ".new";
  files_[rank] = open(unready.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  must(files_[rank] >= 0 && flock(files_[rank], LOCK_EX) == 0, "join the communicator");
  publish({});
  std::filesystem::rename(unready, path_of(rank));
  const Clock::time_point begun = Clock::now();
  for (int other = 0; other < size; ++other) {
    while (files_[other] < 0 && (files_[other] = open(path_of(other).c_str(), O_RDONLY | O_CLOEXEC)) < 0) {
      if (Clock::now() - begun > patience())
        fault(FaultKind::api_misuse, "deadlock: rank {} has not joined the communicator", other);
      rest(begun);
    }
  }
  meet(fmt::format("ncclCommInitRank for {} ranks", size), {});
  if (rank == 0) std::filesystem::remove_all(folder);
}

Clique::~Clique() {
  for (const int file : files_) close(file);
}

Clique::Header Clique::header_of(int rank) const {
  Header header;
  read_at(files_[rank], 0, std::as_writable_bytes(std::span(&header, 1)));
  return header;
}

// The count goes last, so whoever sees it sees the rest.
void Clique::publish(const Header& header) const {
  const auto bytes = std::as_bytes(std::span(&header, 1));
  write_at(files_[rank_], sizeof header.arrivals, bytes.subspan(sizeof header.arrivals));
  write_at(files_[rank_], 0, bytes.first(sizeof header.arrivals));
}

void Clique::await_all(uint64_t arrivals, const std::string& description) const {
  const Clock::time_point begun = Clock::now();
  for (int other = 0; other < std::ssize(files_); ++other) {
    while (other != rank_) {
      const bool lives = is_alive(files_[other]);
      const Header header = header_of(other);
      if (header.arrivals >= arrivals) break;
      if (Clock::now() - begun > patience()) {
        fault(FaultKind::api_misuse, "deadlock: rank {} waits in {}, and rank {} does not come", rank_,
              description, other);
      }
      if (!lives)
        throw Lost();  // NOLINT(bugprone-std-exception-baseclass): the driver must not take it for an error.
      rest(begun);
    }
  }
}

std::vector<std::vector<std::byte>> Clique::meet(const std::string& description,
                                                 std::span<const std::byte> own) {
  write_at(files_[rank_], sizeof(Header), std::as_bytes(std::span(description)));
  write_at(files_[rank_], static_cast<off_t>(sizeof(Header) + description.size()), own);
  publish({++arrivals_, description.size(), own.size()});
  await_all(arrivals_, description);

  std::vector<std::vector<std::byte>> all;
  std::string mismatch;
  for (int other = 0; other < std::ssize(files_); ++other) {
    const Header header = header_of(other);
    std::string theirs(header.description_bytes, ' ');
    read_at(files_[other], sizeof(Header), std::as_writable_bytes(std::span(theirs)));
    read_at(files_[other], static_cast<off_t>(sizeof(Header) + theirs.size()),
            all.emplace_back(header.bytes));
    if (theirs != description) mismatch = fmt::format("rank {} is in {}", other, theirs);
  }
  publish({++arrivals_, description.size(), own.size()});
  await_all(arrivals_, description);
  if (!mismatch.empty())
    fault(FaultKind::api_misuse, "mismatched collectives: rank {} is in {}, but {}", rank_, description,
          mismatch);
  return all;
}

}  // namespace gradplan::simulator
