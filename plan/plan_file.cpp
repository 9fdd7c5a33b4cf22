#include "plan/plan_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "plan/tables.h"
#include "plan/validate.h"
#include "support/file.h"
#include "support/hash.h"

namespace gradplan::plan {
namespace {

/// As in PNG, the first and last bytes expose a transfer that dropped the high bit or changed line ends.
constexpr std::array<char, 8> kMagic{'\x89', 'G', 'P', 'L', 'A', 'N', '\r', '\n'};

/// The tables, the constants, the code and the initial state follow, in that order. The last three stay
/// outside the FlatBuffer, which could not exceed 2 GiB.
struct Header {
  std::array<char, 8> magic = kMagic;
  uint64_t checksum = 0;  ///< Of every byte after it.
  uint64_t version = kFormatVersion;
  uint64_t table_bytes = 0;
  uint64_t constant_bytes = 0;
  uint64_t code_bytes = 0;
  uint64_t initial_state_bytes = 0;
};
static_assert(sizeof(Header) == 56 && std::endian::native == std::endian::little);

constexpr size_t kChecksummedFrom = offsetof(Header, version);

/// Checks all that the header promises. `subject` names the bytes in messages.
Header read_header(const SharedBytes& bytes, const std::string& subject) {
  const std::span<const std::byte> file = bytes.view;
  user_check(!file.empty(), "{} is empty", subject);
  Header header;
  std::memcpy(static_cast<void*>(&header), file.data(), std::min(file.size(), sizeof header));
  user_check(header.magic == kMagic, "{} is not a gradplan plan; `gradplan compile` makes one", subject);
  user_check(file.size() >= sizeof header, "{} is truncated: its header ends early", subject);
  user_check(
      header.version <= kFormatVersion,
      "{} has plan format version {}, and this gradplan reads up to version {}: use a newer gradplan, or "
      "compile the model again",
      subject, header.version, kFormatVersion);

  uint64_t expected = sizeof header;
  for (const uint64_t section :
       {header.table_bytes, header.constant_bytes, header.code_bytes, header.initial_state_bytes}) {
    user_check(!__builtin_add_overflow(expected, section, &expected), "{} is damaged: bad header", subject);
  }
  user_check(file.size() == expected, "{} is {}: it has {} bytes, and its header says {}", subject,
             file.size() < expected ? "truncated" : "damaged", file.size(), expected);
  const SharedBytes checksummed = bytes.part(kChecksummedFrom, file.size() - kChecksummedFrom);
  user_check(header.checksum == hash_pieces({&checksummed, 1}), "{} is damaged: its checksum does not match",
             subject);
  return header;
}

/// The section has a byte for each slot, 1 if it has an initial value and 0 if not, and then those values.
/// False if it does not fit the slots.
bool attach_initial_state(const SharedBytes& section, std::vector<StateSlot>& slots) {
  size_t offset = slots.size();
  if (section.view.size() < offset) return false;
  for (size_t index = 0; index < slots.size(); ++index) {
    if (section.view[index] == std::byte{0}) continue;
    const size_t bytes = slots[index].variable.whole_type().bytes();
    if (bytes > section.view.size() - offset) return false;
    slots[index].initial = section.part(offset, bytes);
    offset += bytes;
  }
  return offset == section.view.size();
}

/// A copy that leaves no second one in memory.
std::vector<std::byte> fetch(const SharedBytes& section) {
  std::vector<std::byte> bytes;
  bytes.reserve(section.view.size());
  section.stream([&](size_t, std::span<const std::byte> chunk) {
    bytes.insert(bytes.end(), chunk.begin(), chunk.end());
  });
  return bytes;
}

Plan parse(const SharedBytes& file, const std::string& subject) {
  const Header header = read_header(file, subject);
  size_t end = sizeof header;
  const auto next_section = [&](size_t bytes) { return file.part(std::exchange(end, end + bytes), bytes); };
  std::optional<Plan> plan = decode_tables(next_section(header.table_bytes).view);
  if (!plan) user_error("{} is damaged: its tables cannot be read", subject);
  plan->constants = fetch(next_section(header.constant_bytes));
  plan->code = fetch(next_section(header.code_bytes));
  if (const auto fault = find_fault(*plan)) user_error("{} is malformed: {}", subject, *fault);
  user_check(attach_initial_state(next_section(header.initial_state_bytes), plan->state),
             "{} is malformed: its initial state does not fit its state slots", subject);
  return std::move(*plan);
}

SharedBytes copy_of(std::span<const std::byte> bytes) {
  return SharedBytes::from({bytes.begin(), bytes.end()});
}

/// The file, in pieces that borrow from the plan.
std::vector<SharedBytes> pieces_of(const Plan& plan) {
  if (const auto fault = find_fault(plan)) internal_error("malformed plan: {}", *fault);
  std::vector<std::byte> has_initial;
  Header header{.constant_bytes = plan.constants.size(), .code_bytes = plan.code.size()};
  for (const StateSlot& slot : plan.state) {
    has_initial.push_back(slot.initial.view.empty() ? std::byte{0} : std::byte{1});
    header.initial_state_bytes += 1 + slot.initial.view.size();
  }
  const SharedBytes tables = SharedBytes::from(encode_tables(plan));
  header.table_bytes = tables.view.size();

  const auto header_bytes = std::as_bytes(std::span(&header, 1));
  std::vector<SharedBytes> pieces{copy_of(header_bytes.subspan(kChecksummedFrom)), tables,
                                  SharedBytes{plan.constants}, SharedBytes{plan.code},
                                  SharedBytes::from(std::move(has_initial))};
  for (const StateSlot& slot : plan.state) pieces.push_back(slot.initial);
  header.checksum = hash_pieces(pieces);
  pieces[0] = copy_of(header_bytes);
  return pieces;
}

}  // namespace

std::vector<std::byte> serialize(const Plan& plan) {
  std::vector<std::byte> file;
  for (const SharedBytes& piece : pieces_of(plan))
    file.insert(file.end(), piece.view.begin(), piece.view.end());
  return file;
}

Plan deserialize(std::span<const std::byte> bytes) { return parse(copy_of(bytes), "the plan"); }

void save(const Plan& plan, const std::string& path) {
  const std::vector<SharedBytes> pieces = pieces_of(plan);
  std::vector<std::span<const std::byte>> views(pieces.size());
  std::ranges::transform(pieces, views.begin(), &SharedBytes::view);
  write_file_atomically(path, views);
}

Plan load(const std::string& path) { return parse(map_file(path), "'" + path + "'"); }

}  // namespace gradplan::plan
