#include "runtime/plan/plan_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "runtime/base/file.h"
#include "runtime/base/hash.h"
#include "runtime/plan/tables.h"
#include "runtime/plan/validate.h"

namespace gradplan::plan {
namespace {

/// As in PNG, the first and last bytes expose a transfer that dropped the high bit or changed line ends.
constexpr std::array<char, 8> kMagic{'\x89', 'G', 'P', 'L', 'A', 'N', '\r', '\n'};

/// The tables, the constants and the code follow, in that order. The last two stay outside the FlatBuffer,
/// which could not exceed 2 GiB.
struct Header {
  std::array<char, 8> magic = kMagic;
  uint64_t checksum = 0;  ///< Of every byte after it.
  uint64_t version = kFormatVersion;
  uint64_t table_bytes = 0;
  uint64_t constant_bytes = 0;
  uint64_t code_bytes = 0;
};
static_assert(sizeof(Header) == 48 && std::endian::native == std::endian::little);

uint64_t checksum_of(std::span<const std::byte> file) {
  return hash_bytes(file.subspan(offsetof(Header, version)));
}

/// Checks all that the header promises. `subject` names the bytes in messages.
Header read_header(std::span<const std::byte> file, const std::string& subject) {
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
  for (const uint64_t section : {header.table_bytes, header.constant_bytes, header.code_bytes}) {
    user_check(!__builtin_add_overflow(expected, section, &expected), "{} is damaged: bad header", subject);
  }
  user_check(file.size() == expected, "{} is {}: it has {} bytes, and its header says {}", subject,
             file.size() < expected ? "truncated" : "damaged", file.size(), expected);
  user_check(header.checksum == checksum_of(file), "{} is damaged: its checksum does not match", subject);
  return header;
}

Plan parse(std::span<const std::byte> file, const std::string& subject) {
  const Header header = read_header(file, subject);
  std::optional<Plan> plan = decode_tables(file.subspan(sizeof header, header.table_bytes));
  if (!plan) user_error("{} is damaged: its tables cannot be read", subject);
  const auto constants = file.subspan(sizeof header + header.table_bytes, header.constant_bytes);
  const auto code = file.last(header.code_bytes);
  plan->constants.assign(constants.begin(), constants.end());
  plan->code.assign(code.begin(), code.end());
  if (const auto fault = find_fault(*plan)) user_error("{} is malformed: {}", subject, *fault);
  return std::move(*plan);
}

}  // namespace

std::vector<std::byte> serialize(const Plan& plan) {
  if (const auto fault = find_fault(plan)) internal_error("malformed plan: {}", *fault);
  const std::vector<std::byte> tables = encode_tables(plan);
  Header header{
      .table_bytes = tables.size(), .constant_bytes = plan.constants.size(), .code_bytes = plan.code.size()};
  std::vector<std::byte> file(sizeof header + tables.size() + plan.constants.size() + plan.code.size());
  auto end = file.begin() + sizeof header;
  for (const auto* section : {&tables, &plan.constants, &plan.code})
    end = std::ranges::copy(*section, end).out;
  std::memcpy(file.data(), &header, sizeof header);
  header.checksum = checksum_of(file);
  std::memcpy(file.data(), &header, sizeof header);
  return file;
}

Plan deserialize(std::span<const std::byte> bytes) { return parse(bytes, "the plan"); }

void save(const Plan& plan, const std::string& path) { write_file_atomically(path, serialize(plan)); }

Plan load(const std::string& path) { return parse(map_file(path).view, "'" + path + "'"); }

}  // namespace gradplan::plan
