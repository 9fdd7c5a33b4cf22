#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace gradplan::simulator {

/// The processes of one NCCL communicator. They meet through files in a folder: one for each rank, which it
/// keeps locked for as long as it lives.
class Clique {
 public:
  /// A new, empty folder.
  static std::string make_folder();

  /// Waits for the others to join.
  Clique(const std::string& folder, int rank, int size);
  Clique(const Clique&) = delete;
  Clique& operator=(const Clique&) = delete;
  ~Clique();

  /// A rank has died, or aborted.
  struct Lost {};

  /// Gives every rank's bytes. Throws a Fault if the ranks describe the meeting differently, or one does
  /// not come, and Lost if one has gone without a word.
  std::vector<std::vector<std::byte>> meet(const std::string& description, std::span<const std::byte> own);

 private:
  struct Header;

  Header header_of(int rank) const;
  void publish(const Header& header) const;
  void await_all(uint64_t arrivals, const std::string& description) const;

  int rank_;
  std::vector<int> files_;  ///< By rank.
  uint64_t arrivals_ = 0;
};

}  // namespace gradplan::simulator
