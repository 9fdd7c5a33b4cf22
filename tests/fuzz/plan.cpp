#include <algorithm>
#include <array>
#include <cstring>

#include "plan/plan_file.h"
#include "plan/report/report.h"
#include "support/hash.h"
#include "tests/fuzz/fuzz.h"

namespace gradplan::fuzz {
namespace {

/// The header's words, as docs/plan-format.md lists them.
enum Word : uint8_t { magic, checksum, version, table_bytes, constant_bytes, code_bytes, state_bytes, words };

/// Repairs the length of the tables and the checksum, which would stop nearly every mutation at the door.
std::vector<std::byte> resealed(std::span<const std::byte> input) {
  std::vector<std::byte> file(input.begin(), input.end());
  std::array<uint64_t, words> header{};
  if (file.size() < sizeof header) return file;
  std::memcpy(header.data(), file.data(), sizeof header);
  header[table_bytes] =
      file.size() - sizeof header - header[constant_bytes] - header[code_bytes] - header[state_bytes];
  std::memcpy(file.data(), header.data(), sizeof header);
  header[checksum] = hash_bytes(std::span(file).subspan(version * sizeof(uint64_t)));
  std::memcpy(file.data(), header.data(), sizeof header);
  return file;
}

}  // namespace

// The code is never run: a plan is trusted for that.
void exercise(const SharedBytes& input) {
  const plan::Plan plan = plan::deserialize(resealed(input.view));
  plan::report_text(plan);
  plan::report_json(plan);
  plan::report_html(plan, "fuzz");
  const std::vector<std::byte> saved = plan::serialize(plan);
  try {
    internal_check(plan::serialize(plan::deserialize(saved)) == saved, "the plan changes when it is loaded");
  } catch (const UserError& error) {
    internal_error("the plan cannot be loaded once saved: {}", error.what());
  }
}

}  // namespace gradplan::fuzz
